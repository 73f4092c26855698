"""The learners of a data-parallel run, as each sees the others. With one learner, every function here is trivial.

All of them must make the same calls in the same order.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")
LOOPBACK = {"darwin": "lo0", "win32": None}.get(sys.platform, "lo")  # on Windows, gloo finds its own way
rank, world_size = 0, 1


@contextmanager
def joined(meeting_file: Path, own_rank: int, learners: int, device: torch.device) -> Iterator[None]:
    global rank, world_size
    backend, store = "nccl" if device.type == "cuda" else "gloo", distributed.FileStore(str(meeting_file), learners)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    patience = timedelta(days=1)  # the others wait while the first evaluates
    distributed.init_process_group(backend, store=store, rank=own_rank, world_size=learners, timeout=patience)
    rank, world_size = own_rank, learners
    try:
        yield
    finally:
        rank, world_size = 0, 1
        distributed.destroy_process_group()


def gather(value: T) -> list[T]:
    """Each learner's value, in the order of their ranks."""
    values = [value] * world_size
    if world_size > 1:
        distributed.all_gather_object(values, value)
    return values


def gather_tensor(tensor: Tensor) -> list[Tensor]:
    if world_size == 1:
        return [tensor]
    tensors = [torch.empty_like(tensor) for _ in range(world_size)]
    distributed.all_gather(tensors, tensor)
    return tensors


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """In place, and in one message."""
    if world_size > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        parts = flat.div_(world_size).split_with_sizes([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))
