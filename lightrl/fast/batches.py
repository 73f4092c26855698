"""Making and cutting TensorDicts without their checks on each leaf."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.fast import switch


def batch_of(leaves: Mapping[tuple[str, ...], Any], shape: tuple[int, ...]) -> TensorDict:
    """From arrays and tensors that are known to begin with this shape, by their nested keys."""
    if not switch.is_on():
        return TensorDict({key: torch.as_tensor(leaf) for key, leaf in leaves.items()}, shape)
    tree: dict[str, Any] = {}
    for (*path, name), leaf in leaves.items():
        branch = tree
        for step in path:
            branch = branch.setdefault(step, {})
        branch[name] = leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf)
    return _wrap(tree, torch.Size(shape))


def _wrap(tree: dict[str, Any], shape: torch.Size) -> TensorDict:
    source = {name: _wrap(each, shape) if type(each) is dict else each for name, each in tree.items()}
    return TensorDict._new_unsafe(source, shape)


def split_batch(batch: TensorDict, size: int, order: Tensor | None = None) -> list[TensorDict]:
    """`batch[order].split(size)`."""
    if not switch.is_unobserved():
        return list((batch if order is None else batch[order]).split(size))
    rows, *rest = batch.shape
    sizes = [min(size, rows - start) for start in range(0, rows, size)]
    leaves = {
        key: (leaf if order is None else _rows(leaf, order)).split_with_sizes(sizes)
        if isinstance(leaf, Tensor)
        else split_batch(leaf, size, order)
        for key, leaf in batch.items()
    }
    return [
        TensorDict._new_unsafe(dict(zip(leaves, parts, strict=True)), torch.Size([count, *rest]))
        for count, *parts in zip(sizes, *leaves.values(), strict=True)
    ]


def _rows(leaf: Tensor, order: Tensor) -> Tensor:
    if leaf.is_cpu and not leaf.requires_grad and leaf.dtype is not torch.bfloat16:
        return torch.from_numpy(leaf.numpy().take(order.numpy(), 0))  # several times faster on short rows
    return leaf.index_select(0, order)
