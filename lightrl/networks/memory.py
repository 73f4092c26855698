"""Refuses networks and batches that this machine could not hold, before they are allocated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightrl.config import checks
from lightrl.errors import UsageError

_MOST_TENSORS = 10_000
_SURE_TO_FIT = 2**20  # bytes
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class TensorBudget(TorchFunctionMode):
    """A context that adds up the tensors that any code is about to make, the user's own modules included."""

    def __init__(self, what: str) -> None:
        super().__init__()
        self.what, self.bytes, self.count = what, 0, 0

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _FACTORIES and args:
            self.bytes += torch.empty(*args, dtype=kwargs.get("dtype"), device="meta").nbytes
            self.count += 1
            if self.count > _MOST_TENSORS:
                raise UsageError(f"{self.what} would have over {_MOST_TENSORS:,} tensors. Give them fewer layers.")
            if self.bytes > _SURE_TO_FIT:  # asking the machine takes longer than making a small tensor
                checks.fits_in_memory(self.what, 4 * self.bytes, "Lower their sizes.")  # with gradients and moments
        return func(*args, **kwargs)


def require_batch_fits(networks: nn.Module, frames: int, device: torch.device) -> None:
    """A layer keeps one number for each of its biases and each frame, until the backward pass."""
    biases = (each for name, each in networks.named_parameters() if "bias" in name and each.requires_grad)
    if device.type == "cpu":
        remedy = "Lower batch_size, or the size of the networks."
        checks.fits_in_memory(f"An update on {frames:,} frames", 4 * frames * sum(map(torch.numel, biases)), remedy)


def require_pairs_fit(pairs: int, device: torch.device) -> None:
    """The quantile loss compares each quantile with each target, and holds four numbers for each pair."""
    if device.type == "cpu":
        checks.fits_in_memory("The quantile loss", 16 * pairs, "Lower quantiles or batch_size.")
