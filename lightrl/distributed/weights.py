"""Handing the learner's weights to workers: through shared memory, or as a copy."""

import time

import torch
from torch import nn


class SharedWeights:
    """One writer, many readers, and no lock for a killed process to hold.

    The counter is odd during a write, so a reader that sees it odd or changed copies again.
    """

    def __init__(self, module: nn.Module) -> None:
        self._tensors = [tensor.detach().to("cpu", copy=True).share_memory_() for tensor in tensors_of(module)]
        self._counters = torch.zeros(2, dtype=torch.int64).share_memory_()  # writes begun and ended; version

    @torch.no_grad()
    def publish(self, module: nn.Module, version: int) -> None:
        self._counters[0] += 1
        for shared, tensor in zip(self._tensors, tensors_of(module), strict=True):
            shared.copy_(tensor)
        self._counters[1] = version
        self._counters[0] += 1

    @torch.no_grad()
    def copy_into(self, module: nn.Module) -> int:
        """Returns the version copied."""
        while True:
            writes, version = self._counters.tolist()
            if writes % 2 == 0:
                for tensor, shared in zip(tensors_of(module), self._tensors, strict=True):
                    tensor.copy_(shared)
                if self._counters.tolist() == [writes, version]:
                    return version
            time.sleep(1e-4)


class CopiedWeights:
    """For workers on other machines. Arrays, which Ray sends without pickling them."""

    def __init__(self, module: nn.Module, version: int) -> None:
        self._arrays, self._version = [tensor.numpy(force=True).copy() for tensor in tensors_of(module)], version

    @torch.no_grad()
    def copy_into(self, module: nn.Module) -> int:
        for tensor, array in zip(tensors_of(module), self._arrays, strict=True):
            tensor.copy_(torch.tensor(array))
        return self._version


def tensors_of(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]
