"""Faster CPU routes to the two costs of a dense network. Anywhere else, these are torch's own functions.

torch sends both to MKL, which on AMD processors leaves the widest instructions unused. oneDNN and NumPy do not.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_HEAVY_PRODUCT = 2**22  # multiplications; below this the longer call costs more than it saves
_MANY_ENTRIES = 2**14
_HAS_WIDE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_heavy(rows: int, weight: Tensor) -> bool:
    """Whether `linear` takes its own route for so many rows."""
    return _HAS_WIDE_ONEDNN and is_plain(weight) and rows * weight.numel() >= _HEAVY_PRODUCT


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.ndim == 2 and is_heavy(x.shape[0], weight):
        return _Linear.apply(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def times_transposed(left: np.ndarray, right: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """`left @ right.T + bias`. oneDNN would copy a transposed `left`, which only a wide product repays."""
    is_wide = min(left.shape[0], right.shape[0]) >= 128
    if left.size * len(right) >= _HEAVY_PRODUCT and _HAS_WIDE_ONEDNN and (is_wide or left.flags.c_contiguous):
        given = [None if each is None else torch.from_numpy(each) for each in (left, right, bias)]
        return torch.ops.mkldnn._linear_pointwise.default(*given, "none", [], "").numpy()
    product = left.dot(right.T)
    if bias is not None:
        product += bias
    return product


def tanh_slope(slope: np.ndarray, output: np.ndarray) -> np.ndarray:
    if output.size >= _MANY_ENTRIES:  # one pass, not three
        return torch.ops.aten.tanh_backward.default(torch.from_numpy(slope), torch.from_numpy(output)).numpy()
    return slope * (1 - output * output)


def tanh(x: Tensor) -> Tensor:
    return torch.from_numpy(np.tanh(x.numpy())) if is_plain(x) and not x.requires_grad else x.tanh()


def is_plain(x: Tensor) -> bool:
    """Float32 on the CPU, with nothing at work that must see each of torch's own operations."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype is torch.float32
        and not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
        and not torch.jit.is_tracing()
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():  # for a second derivative
        return torch.nn.functional.linear(left, right, bias)
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        of_weight = None
        if for_weight and weight.is_contiguous():
            of_weight = _product(gradient.T, x.T)
        elif for_weight:  # laid out as the weight is, which saves a copy
            of_weight = _product(x.T, gradient.T).T
        return (
            _product(gradient, weight.T) if for_x else None,
            of_weight,
            gradient.sum(0) if for_bias else None,
        )
