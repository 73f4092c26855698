"""What a critic sees of a whole game. Games fail to give it in many ways, for agents that wait, fall or have ended."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import flatdim, flatten
from PIL import Image

from lightrl.envs.actions import walk
from lightrl.envs.spaces import follow_path

_LONGEST_SIDE = 64  # of a state that is a picture


def read_state(env: Any) -> np.ndarray:
    """A copy of its `state()`. It raises whatever the game does."""
    state = env.state()
    if state is None:
        raise NotImplementedError
    if isinstance(state, Mapping | tuple) and hasattr(env, "state_space"):
        return flat(env.state_space, state)
    return _joined(state)


def _joined(state: Any) -> np.ndarray:
    if isinstance(state, Mapping | tuple | list):
        parts = state.values() if isinstance(state, Mapping) else state
        return np.concatenate([np.zeros(0), *(_joined(part).ravel() for part in parts if part is not None)])
    return np.array(state, np.uint8 if getattr(state, "dtype", None) == np.uint8 else np.float32)


def shrunk(state: np.ndarray) -> np.ndarray:
    """A picture of a whole screen would otherwise be a million inputs, kept at each step of each agent."""
    if state.dtype != np.uint8 or state.ndim != 3 or state.shape[2] != 3:
        return state
    return np.asarray(Image.fromarray(state).reduce(math.ceil(max(state.shape) / _LONGEST_SIDE)))


def fitted(state: np.ndarray, size: int) -> np.ndarray:
    """[size] finite floats. A state that has lost the part of some agent is filled up with 0."""
    numbers = (shrunk(state) if state.size > size else state).ravel()[:size]
    whole = np.zeros(size, np.float32)
    whole[: len(numbers)] = numbers
    return finite(whole)


def finite(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(numbers), numbers, np.float32(0))


def flat_size(space: gym.Space) -> int:
    return sum(flatdim(leaf) for _, leaf in walk(space) if leaf.is_np_flattenable)


def flat(space: gym.Space, value: Any) -> np.ndarray:
    """Gymnasium's flat form, with 0 for each part that is missing or does not fit. Sets and graphs are left out."""
    parts = [np.zeros(0)]
    for path, leaf in walk(space):
        if leaf.is_np_flattenable:
            try:
                parts.append(np.reshape(flatten(leaf, follow_path(value, path)), flatdim(leaf)))  # type: ignore[arg-type]
            except (LookupError, TypeError, ValueError, AttributeError):
                parts.append(np.zeros(flatdim(leaf)))
    return np.concatenate(parts, dtype=np.float32)
