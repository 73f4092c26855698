"""lightrl's own random numbers. An environment that reseeds the global generators cannot make these repeat.

Each thread of a run has one NumPy generator, which serves arrays and CPU tensors alike, so that acting draws the same
noise with and without the fast paths. Outside a run the draws come from the global generators.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightrl.runtime import tracing


class _Generators(threading.local):
    def __init__(self) -> None:
        self.given: Tensor | None = None
        self.host: np.random.Generator | None = None
        self.by_device: dict[torch.device, torch.Generator] = {}


_own = _Generators()


def seed(number: int) -> None:
    _own.host, _own.by_device = np.random.default_rng(number), {}


def state_dict() -> dict[str, Any] | None:
    if _own.host is None:
        return None
    devices = {str(device): generator.get_state() for device, generator in _own.by_device.items()}
    return {"host": _own.host.bit_generator.state, "devices": devices}


def load_state_dict(state: dict[str, Any] | None) -> None:
    _own.host, _own.by_device = None if state is None else np.random.default_rng(0), {}
    if state is not None and _own.host is not None:
        _own.host.bit_generator.state = state["host"]
        for device in map(torch.device, state["devices"]):
            if device.type != "cuda" or device.index < torch.cuda.device_count():
                _own.by_device[device] = torch.Generator(device).set_state(state["devices"][str(device)])


def generator() -> np.random.Generator:
    return _own.host or np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]


@contextmanager
def normals_given(draw: Tensor) -> Iterator[None]:
    """Meanwhile a normal draw of this shape is this one, and a uniform draw is its quantile."""
    _own.given = draw
    try:
        yield
    finally:
        _own.given = None


def normal_like(like: Tensor) -> Tensor:
    if _own.given is not None and _own.given.shape == like.shape:
        return _own.given.to(like)
    if tracer := tracing.current.tracer:
        return tracer.drawn(normal_like, like)
    if _own.host is None:
        return torch.randn_like(like)
    if like.device.type != "cuda":
        return torch.from_numpy(_own.host.standard_normal(like.shape, np.float32)).to(like)
    return torch.empty_like(like).normal_(generator=_on(like.device))


def uniform_like(like: Tensor) -> Tensor:
    """From 0 to 1."""
    if _own.given is not None and _own.given.shape == like.shape:
        return torch.special.ndtr(_own.given).to(like)
    if tracer := tracing.current.tracer:
        return tracer.drawn(uniform_like, like)
    if _own.host is None:
        return torch.rand_like(like)
    if like.device.type != "cuda":
        return torch.from_numpy(_own.host.random(like.shape, np.float32)).to(like)
    return torch.empty_like(like).uniform_(generator=_on(like.device))


def gumbel_like(like: Tensor) -> Tensor:
    if tracer := tracing.current.tracer:
        return tracer.drawn(gumbel_like, like)
    if _own.host is not None and like.device.type != "cuda":
        return torch.from_numpy(_own.host.gumbel(size=like.shape)).to(like)
    # A uniform draw of 0 would give infinite noise, which could select a forbidden action.
    return -(-uniform_like(like).clamp(min=1e-20).log()).log()


def permutation(count: int, device: torch.device) -> Tensor:
    if _own.host is None:
        return torch.randperm(count, device=device)
    if device.type != "cuda":
        return torch.from_numpy(_own.host.permutation(count)).to(device)
    return torch.randperm(count, device=device, generator=_on(device))


def _on(device: torch.device) -> torch.Generator:
    if device not in _own.by_device:
        _own.by_device[device] = torch.Generator(device).manual_seed(int(generator().integers(2**62)))
    return _own.by_device[device]
