"""Target networks: frozen copies that follow their originals slowly."""

import copy
from typing import TypeVar

import torch
from torch import nn

from lightrl.fast import updates

Network = TypeVar("Network", bound=nn.Module)


def target_copy(module: Network) -> Network:
    """A copy that takes no gradients, to serve as a target network."""
    return copy.deepcopy(module).requires_grad_(False)


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Moves a target network the share `tau` of the way to its original (Polyak averaging). Buffers are copied."""
    updates.lerp_(list(target.parameters()), list(online.parameters()), tau)
    for buffer, original in zip(target.buffers(), online.buffers(), strict=True):
        buffer.copy_(original)
