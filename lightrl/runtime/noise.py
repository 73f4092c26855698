"""lightrl's own random numbers. An environment that reseeds the global generators cannot make these repeat.

Each thread of a run has one NumPy generator, which serves arrays and CPU tensors alike, so that acting draws the same
noise with and without the fast paths. Outside a run the draws come from the global generators.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightrl.aliases import StateDict
from lightrl.runtime import scopes, tracing
from lightrl.runtime.tracing import Sampler, Source


class _Generators(threading.local):
    def __init__(self) -> None:
        self.source: Source | None = None
        self.host: np.random.Generator | None = None
        self.by_device: dict[torch.device, torch.Generator] = {}


_own = _Generators()


def seed(number: int) -> None:
    _own.host, _own.by_device = np.random.default_rng(number), {}


def state_dict() -> StateDict | None:
    if _own.host is None:
        return None
    devices = {str(device): generator.get_state() for device, generator in _own.by_device.items()}
    return {"host": _own.host.bit_generator.state, "devices": devices}


def load_state_dict(state: StateDict | None) -> None:
    _own.host, _own.by_device = None if state is None else np.random.default_rng(0), {}
    if state is not None and _own.host is not None:
        _own.host.bit_generator.state = state["host"]
        for device in map(torch.device, state["devices"]):
            if device.type != "cuda" or device.index < torch.cuda.device_count():
                _own.by_device[device] = torch.Generator(device).set_state(state["devices"][str(device)])


def generator() -> np.random.Generator:
    return _own.host or np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]


def draws_of(step: Callable[[], object]) -> list["Draw"]:
    """What the function draws, in order. It is run once on placeholders, so no generator moves."""
    found = []

    def note(sampler: Sampler, like: Tensor) -> Tensor:
        found.append(Draw(sampler, like.detach()))
        return torch.full_like(like, 0.5)

    with _drawing_from(note):
        step()
    return found


class Draw(NamedTuple):
    sampler: Sampler
    like: Tensor

    def sample(self, *leading: int) -> Tensor:
        """Fresh noise, with these further dimensions in front, such as the steps of a rollout."""
        return self.sampler(self.like.new_empty(*leading, *self.like.shape))


@contextmanager
def given(draws: Sequence[Tensor]) -> Iterator[None]:
    """Meanwhile the draws are these, in the order of `draws_of`. That makes noise an input of a traced function."""
    left = list(draws)

    def take(_: Sampler, like: Tensor) -> Tensor:
        if not left or left[0].shape != like.shape:
            raise ValueError(f"The noise that was given lacks draw {len(draws) - len(left)}, of {tuple(like.shape)}.")
        return left.pop(0)

    with _drawing_from(take):
        yield
    if left:
        raise ValueError(f"{len(left)} of the {len(draws)} draws that were given went unused.")


def is_supplied() -> bool:
    """Whether draws are being given or listed. They must then be made as tensors."""
    return _own.source is not None


def normals_given(draw: Tensor) -> AbstractContextManager[None]:
    """Meanwhile a normal draw of this shape is this one, and a uniform draw is its quantile."""
    outer = _own.source

    def reuse(sampler: Sampler, like: Tensor) -> Tensor:
        if like.shape == draw.shape and sampler is not gumbel_like:
            return (draw if sampler is normal_like else torch.special.ndtr(draw)).to(like)
        with _drawing_from(outer):
            return sampler(like)

    return _drawing_from(reuse)


def _drawing_from(source: Source | None) -> AbstractContextManager[None]:
    return scopes.attribute(_own, "source", source)


def _unless_supplied(sample: Sampler) -> Sampler:
    @wraps(sample)
    def sampler(like: Tensor) -> Tensor:
        if source := _own.source or tracing.current.tracer:
            return source(sampler, like)
        return sample(like)

    return sampler


@_unless_supplied
def normal_like(like: Tensor) -> Tensor:
    if _own.host is None:
        return torch.randn_like(like)
    if like.device.type != "cuda":
        return torch.from_numpy(_own.host.standard_normal(like.shape, np.float32)).to(like)
    return torch.empty_like(like).normal_(generator=_on(like.device))


@_unless_supplied
def uniform_like(like: Tensor) -> Tensor:
    """From 0 to 1."""
    if _own.host is None:
        return torch.rand_like(like)
    if like.device.type != "cuda":
        return torch.from_numpy(_own.host.random(like.shape, np.float32)).to(like)
    return torch.empty_like(like).uniform_(generator=_on(like.device))


@_unless_supplied
def gumbel_like(like: Tensor) -> Tensor:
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
