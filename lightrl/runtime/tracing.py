"""Whether a step or an update is being traced into a graph, for code that must then go another way."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor


class Tracer(Protocol):
    """Turns values that differ from one update to the next into inputs of the graph."""

    def drawn(self, draw: Callable[[Tensor], Tensor], like: Tensor) -> Tensor: ...


class _Current(threading.local):
    tracer: Tracer | None = None


current = _Current()


@contextmanager
def traced_by(tracer: Tracer | None) -> Iterator[None]:
    before, current.tracer = current.tracer, tracer
    try:
        yield
    finally:
        current.tracer = before


def is_traced(tensor: Tensor) -> bool:
    """Whether a graph is being recorded or `torch.vmap` is at work."""
    if current.tracer or torch.compiler.is_compiling():
        return True
    return torch.overrides.has_torch_function_unary(tensor) or is_mapped(tensor)  # make_fx is a function mode


def is_mapped(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor) is not tensor


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its values: that would stall a device, and be frozen into a graph."""
    return tensor.is_cpu and not is_traced(tensor)
