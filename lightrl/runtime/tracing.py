"""Whether a step or an update is being traced into a graph, for code that must then go another way."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeAlias

import torch
from torch import Tensor

from lightrl.runtime import scopes

Sampler: TypeAlias = Callable[[Tensor], Tensor]  # noise of the shape, type and device of its argument
Source: TypeAlias = Callable[[Sampler, Tensor], Tensor]  # answers in place of a sampler


class _Current(threading.local):
    tracer: Source | None = None  # it makes each draw of noise an input of the graph


current = _Current()


def traced_by(tracer: Source | None) -> AbstractContextManager[None]:
    return scopes.attribute(current, "tracer", tracer)


def is_traced(tensor: Tensor) -> bool:
    """Whether a graph is being recorded or `torch.vmap` is at work."""
    if current.tracer or torch.compiler.is_compiling():
        return True
    return torch.overrides.has_torch_function_unary(tensor) or is_mapped(tensor)  # make_fx is a function mode


def is_mapped(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor) is not tensor


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python may branch on its values: that would stall a device, and be frozen into a graph."""
    return tensor.is_cpu and current.tracer is None and not torch.compiler.is_exporting()
