"""Where a recorded tensor lies. Views of one another share a buffer, so an operation that only makes one is no work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(eq=False)
class Buffer:
    """`storage` is its memory if that outlives a call of the graph. Others are given theirs later, and take turns."""

    size: int = 0  # bytes
    storage: torch.UntypedStorage | None = None


class Lookup(NamedTuple):
    """A dimension of this `stride` and `size`, in which the place is read from an `index`."""

    index: "View"  # type: ignore[assignment]  # a tuple's method
    stride: int
    size: int


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lookup: Lookup | None = None

    def expand(self, shape: tuple[int, ...]) -> "View":
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + tuple(own))

    def select(self, dims: Sequence[int]) -> "View":
        """With these dimensions alone, in this order."""
        shape, strides = (tuple(each[dim] for dim in dims) for each in (self.shape, self.strides))
        lookup = self.lookup and self.lookup._replace(index=self.lookup.index.select(dims))
        return View(self.buffer, self.dtype, self.offset, shape, strides, lookup)

    def narrow(self, dim: int, start: int, length: int) -> "View":
        return self._replace(offset=self.offset + start * self.strides[dim], shape=_with(self.shape, dim, length))

    def indexed(self, dim: int, index: "View") -> "View":
        """What `torch.gather` reads, and `torch.scatter` writes."""
        lookup = Lookup(index, self.strides[dim], self.shape[dim])
        return self._replace(shape=index.shape, strides=_with(self.strides, dim, 0), lookup=lookup)

    def span(self) -> tuple[int, int]:
        """Its first byte in the buffer, and the one after its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        reach += (self.lookup.size - 1) * self.lookup.stride if self.lookup else 0
        return self.offset * self.dtype.itemsize, (self.offset + reach + 1) * self.dtype.itemsize

    def tensor(self) -> torch.Tensor:
        assert self.buffer.storage is not None
        return torch.empty(0, dtype=self.dtype).set_(self.buffer.storage, self.offset, self.shape, self.strides)


def _with(values: tuple[int, ...], place: int, value: int) -> tuple[int, ...]:
    return (*values[:place], value, *values[place + 1 :])
