"""Handing the learner's weights to workers: through shared memory, or as a copy."""

import time
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from lightrl.runtime import machine

_ALIGNMENT = 64


class SharedTensors:
    """Copies of tensors in one block of shared memory. A block each would take a file descriptor each.

    They stay shared only as arguments of a new process, not through a pickle.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._layout, end = [], 0
        for tensor in tensors:
            self._layout.append((end, tensor.nbytes, tensor.dtype, tensor.shape))
            end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._block = torch.empty(max(end, 1), dtype=torch.uint8).share_memory_()
        for view, tensor in zip(self.views(), tensors, strict=True):
            view.copy_(tensor.detach())

    @staticmethod
    def fit(tensors: Sequence[Tensor]) -> bool:
        return sum(each.nbytes + _ALIGNMENT for each in tensors) < 0.9 * machine.free_shared_memory()

    def views(self) -> list[Tensor]:
        """Through NumPy each has a storage of its own, so that saving or pickling one leaves the others out."""
        block, views = self._block.numpy(), []
        for start, size, dtype, shape in self._layout:
            part = torch.from_numpy(block[start : start + size]).view(dtype) if size else torch.empty(0, dtype=dtype)
            views.append(part.view(shape))
        return views


class SharedWeights:
    """One writer, many readers, and no lock for a killed process to hold.

    The counter is odd during a write, so a reader that sees it odd or changed copies again.
    """

    def __init__(self, module: nn.Module) -> None:
        self._shared = SharedTensors([torch.zeros(2, dtype=torch.int64), *tensors_of(module)])

    @cached_property
    def _views(self) -> tuple[Tensor, list[Tensor]]:
        """The first holds the count of writes begun and ended, and the version."""
        counters, *tensors = self._shared.views()
        return counters, tensors

    def __getstate__(self) -> dict[str, SharedTensors]:
        return {"_shared": self._shared}

    @torch.no_grad()
    def publish(self, module: nn.Module, version: int) -> None:
        counters, tensors = self._views
        counters[0] += 1
        for shared, tensor in zip(tensors, tensors_of(module), strict=True):
            shared.copy_(tensor)
        counters[1] = version
        counters[0] += 1

    @torch.no_grad()
    def copy_into(self, module: nn.Module) -> int:
        """Returns the version copied."""
        counters, tensors = self._views
        while True:
            writes, version = counters.tolist()
            if writes % 2 == 0:
                for tensor, shared in zip(tensors_of(module), tensors, strict=True):
                    tensor.copy_(shared)
                if counters.tolist() == [writes, version]:
                    return version
            time.sleep(1e-4)


class CopiedWeights:
    """For workers on other machines, or where shared memory is short. Arrays, which Ray sends without pickling them."""

    def __init__(self, module: nn.Module, version: int) -> None:
        self._arrays, self._version = [tensor.numpy(force=True).copy() for tensor in tensors_of(module)], version

    @torch.no_grad()
    def copy_into(self, module: nn.Module) -> int:
        for tensor, array in zip(tensors_of(module), self._arrays, strict=True):
            tensor.copy_(torch.tensor(array))
        return self._version


def tensors_of(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]
