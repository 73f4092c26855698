"""Operations restated in simpler ones as they are recorded. One that gives NotImplemented is left as it is."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [each for each in parts if each.shape != (0,)]
    if len({each.dtype for each in parts}) != 1:
        return NotImplemented
    shape, sizes = list(parts[0].shape), [each.shape[dim] for each in parts]
    shape[dim] = sum(sizes)
    whole = parts[0].new_empty(shape)
    for place, part in zip(whole.split_with_sizes(sizes, dim), parts, strict=True):
        place.copy_(part)
    return whole


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if len(dims) != 1:
        return NotImplemented
    return torch.cat(x.tensor_split([-shifts[0] % x.shape[dims[0]]], dims[0])[::-1], dims[0])


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.index_select(dims[0], torch.arange(x.shape[dims[0]] - 1, -1, -1)) if len(dims) == 1 else NotImplemented


def _into_zeros(view: Callable[..., Tensor], grad: Tensor, shape: Sequence[int], *where: int) -> Tensor:
    view(zeros := grad.new_zeros(shape), *where).copy_(grad)
    return zeros


def _along(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """A list of places in one dimension, as `gather` and `scatter` take it."""
    dim %= len(shape)
    return index.reshape(-1, *[1] * (len(shape) - dim - 1)).expand(*shape[:dim], -1, *shape[dim + 1 :])


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.gather(dim, _along(index.long(), dim, x.shape)) if x.ndim and index.numel() else NotImplemented


def _flat_rows(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """The places that indices of its first dimensions name, once those are flattened. One that is outside is -1."""
    rows, fits = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
    for index, size in zip(indices, x.shape, strict=False):
        if index is None or index.dtype is not torch.int64:
            return None
        rows, fits = rows * size + index.where(index >= 0, index + size), fits & (index >= -size) & (index < size)
    return rows.where(fits, -1)


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if (rows := _flat_rows(x, indices)) is None:
        return NotImplemented
    return x.flatten(0, len(indices) - 1).index_select(0, rows.flatten()).view(rows.shape + x.shape[len(indices) :])


def _index_put_(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if len(indices) != 1 or (rows := _flat_rows(x, indices)) is None or rows.ndim != 1:
        return NotImplemented
    index = _along(rows, 0, x.shape)
    return (x.scatter_add_ if accumulate else x.scatter_)(0, index, values.expand(index.shape))


def _index_add_(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return x.scatter_add_(dim, _along(index.long(), dim, x.shape), source * alpha) if x.ndim else NotImplemented


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _pow(x: Tensor, exponent: float) -> Tensor:
    if exponent not in (1, 2, 3, 4, 0.5, -0.5) or not x.is_floating_point():
        return NotImplemented
    if exponent < 1:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return math.prod([x] * int(exponent))  # type: ignore[return-value]


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


def _with_places(reduce: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The extreme values, and the first place of each. A NaN is the most extreme."""
    if not x.ndim:
        return NotImplemented
    best, places = reduce(x, dim, True), _along(torch.arange(x.shape[dim]), dim, x.shape)
    first = places.where((x == best) | (x != x), x.shape[dim]).amin(dim, keepdim)
    return best.view(first.shape), first


def _places(reduce: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return NotImplemented if dim is None or not x.ndim else _with_places(reduce, x, dim, keepdim)[1]


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    x = x - x.amax(dim, True)
    return x - x.exp().sum(dim, True).log()


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    x = (x - x.amax(dim, True)).exp()
    return x / x.sum(dim, True)


def _huber(x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    if reduction:
        return NotImplemented
    size = (x - target).abs()
    return torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _huber_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return NotImplemented if reduction else grad * (x - target).clamp(-delta, delta)


def _with_bias(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Tensor:
    """The bias is then added in the loop that applies the activation."""
    return NotImplemented if scales else (left.mm(right) if left.ndim == 2 else left.bmm(right)) + bias


def _on_a_copy(write: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, **kwargs: write(x.clone(), *args, **kwargs)


def _of_booleans(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *where: reduce(x, *where) if x.dtype is torch.bool and x.numel() else NotImplemented


DECOMPOSITIONS: dict[object, Callable[..., object]] = {
    aten.cat.default: _cat,
    aten.stack.default: lambda parts, dim=0: torch.cat([each.unsqueeze(dim) for each in parts], dim),
    aten.roll.default: _roll,
    aten.flip.default: _flip,
    aten.select_backward.default: partial(_into_zeros, aten.select.int),
    aten.slice_backward.default: partial(_into_zeros, aten.slice.Tensor),
    aten.index_select.default: _index_select,
    aten.take.default: lambda x, index: x.flatten()[index],
    aten.index.Tensor: _index,
    aten.index_put_.default: _index_put_,
    aten.index_copy_.default: lambda x, dim, index, source: x.scatter_(dim, _along(index, dim, x.shape), source),
    aten.index_add_.default: _index_add_,
    aten.index_put.default: _on_a_copy(aten.index_put_.default),
    aten.index_copy.default: _on_a_copy(aten.index_copy_.default),
    aten.index_add.default: _on_a_copy(aten.index_add_.default),
    aten.scatter.src: _on_a_copy(aten.scatter_.src),
    aten.scatter.value: _on_a_copy(aten.scatter_.value),
    aten.scatter_add.default: _on_a_copy(aten.scatter_add_.default),
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp,
    aten.clamp_.default: lambda x, *limits: x.copy_(_clamp(x, *limits)),
    aten.clamp_.Tensor: lambda x, *limits: x.copy_(_clamp(x, *limits)),
    aten.pow.Tensor_Scalar: _pow,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.count_nonzero.default: lambda x, dim=None: (x != 0).sum(dim),
    aten.count_nonzero.dim_IntList: lambda x, dim: (x != 0).sum(dim),
    aten.any.default: _of_booleans(torch.amax),
    aten.any.dim: _of_booleans(torch.amax),
    aten.all.default: _of_booleans(torch.amin),
    aten.all.dim: _of_booleans(torch.amin),
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.max.dim: partial(_with_places, torch.amax),
    aten.min.dim: partial(_with_places, torch.amin),
    aten.argmax.default: partial(_places, torch.amax),
    aten.argmin.default: partial(_places, torch.amin),
    aten._log_softmax.default: _log_softmax,
    aten._softmax.default: _softmax,
    aten._log_softmax_backward_data.default: lambda grad, y, dim, _: grad - y.exp() * grad.sum(dim, True),
    aten._softmax_backward_data.default: lambda grad, y, dim, _: y * (grad - (grad * y).sum(dim, True)),
    aten.huber_loss.default: _huber,
    aten.huber_loss_backward.default: _huber_backward,
    aten.addmm.default: _with_bias,
    aten.baddbmm.default: _with_bias,
}
