"""Making and cutting TensorDicts without their checks on each leaf."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.fast import switch


def batch_of(tree: Mapping[str, object], shape: tuple[int, ...]) -> TensorDict:
    """From nested dicts of arrays and tensors that are known to begin with this shape."""
    return _wrap(tree, torch.Size(shape)) if switch.is_on() else TensorDict(tree, shape)


def _wrap(tree: Mapping[str, object], shape: torch.Size) -> TensorDict:
    source = {
        name: torch.from_numpy(each) if type(each) is np.ndarray else _wrap(each, shape) if type(each) is dict else each
        for name, each in tree.items()
    }
    return TensorDict._new_unsafe(source, shape)


class Minibatches(Iterator[TensorDict]):
    """Batches that are not yet made, so that a graph can make and take many in one call.

    Args:
        source: a batch, or anything else that gives one for a list of rows.
        tables: each is [batches, size], and names the rows of those batches.
    """

    def __init__(self, source: Any, tables: Sequence[Any]) -> None:
        self.source, self.tables = source, tables
        self.begun: Iterator[TensorDict] | None = None

    def __next__(self) -> TensorDict:
        self.begun = self.begun or chain.from_iterable(map(partial(batches_of, self.source), self.tables))
        return next(self.begun)


def batches_of(source: Any, table: Any) -> Iterator[TensorDict]:
    """Those that a table names. A batch's are gathered an epoch at a time."""
    if not isinstance(source, TensorDict):
        yield from (source[rows] for rows in table)
        return
    for order in table.flatten().split(len(source)):
        yield from split_batch(source, table.shape[1], order)


def split_batch(batch: TensorDict, size: int, order: Tensor | None = None) -> list[TensorDict]:
    """`batch[order].split(size)`."""
    if not switch.is_unobserved():
        return list((batch if order is None else batch[order]).split(size))
    rows, rest = len(batch if order is None else order), batch.shape[1:]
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
