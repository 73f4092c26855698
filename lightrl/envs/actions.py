"""Actions as a policy makes them, and as an environment takes them.

A policy's action is an index counted from 0, a row of such indices, or a row of floats whose bounds are -1 and 1.
For a Dict or Tuple space it is one row: the indices of all discrete parts, and then the floats of all the others.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

from lightrl.errors import UsageError, suggest

SpacePath: TypeAlias = tuple[str | int, ...]  # the keys that lead into Dicts and Tuples
MASK_KEY = "action_mask"
MAX_DEPTH = 64
_HUGE_BOUND = 1e8  # beyond this a bound is a stand-in for infinity: float32 could not act finely inside it


def walk(space: gym.Space, path: SpacePath = ()) -> Iterator[tuple[SpacePath, Any]]:
    """Each space that is not a Dict or Tuple, with the keys that lead to it."""
    if len(path) > MAX_DEPTH:
        raise UsageError(f"A space is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(space, Dict | Tuple):
        for key, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from walk(part, (*path, key))
    else:
        yield path, space


def nest(space: gym.Space, leaves: Iterator[object]) -> Any:
    """The dicts and tuples of the space, holding `leaves` in the order of `walk`."""
    if isinstance(space, Dict):
        return {key: nest(part, leaves) for key, part in space.spaces.items()}
    return tuple(nest(part, leaves) for part in space.spaces) if isinstance(space, Tuple) else next(leaves)


class ActionCodec:
    """Turns the policy's actions into the environment's own.

    Args:
        bound: the range, from minus to plus this, of any continuous dimension that has no usable bounds.
        only_clips: the space's bounds are a limit for safety, and say nothing of the useful range.

    Attributes:
        continuous: whether an action is floats alone.
        choices: the number of options in each discrete part.
        size: the outputs of a head: the options of all discrete parts together, and then the floats.
        bounded: whether every continuous dimension has usable bounds. One that has none is passed on unscaled.
        parts: those of a Dict or Tuple space, by their dotted paths.
    """

    parts: Mapping[str, "ActionCodec"] = {}

    def __init__(self, space: gym.Space, bound: float | None = None, only_clips: bool = False) -> None:
        self.space = space
        self.choices: tuple[int, ...] = ()
        self.bounded, self.unit_limit = True, np.zeros(0, np.float32)
        if isinstance(space, Dict | Tuple):
            self._join({".".join(map(str, path)): ActionCodec(part, bound) for path, part in walk(space)})
        elif isinstance(space, Box):
            self._scale_to(space, bound, only_clips)
        else:
            self.choices, self._start = _choices_in(space), np.ravel(getattr(space, "start", 0))
        self.continuous, self.size = not self.choices, sum(self.choices) + len(self.unit_limit)

    def _scale_to(self, space: Box, bound: float | None, only_clips: bool) -> None:
        self._low, self._high = space.low.ravel(), space.high.ravel()
        usable = (np.abs(self._low.astype(float)) < _HUGE_BOUND) & (np.abs(self._high.astype(float)) < _HUGE_BOUND)
        usable &= not only_clips
        low, high = np.where(usable, self._low, -(bound or 1.0)), np.where(usable, self._high, bound or 1.0)
        self._middle, self._half_range = (high + low) / 2, (high - low) / 2
        self.bounded = bool(usable.all() or bound)
        self.unit_limit = np.where(usable | bool(bound), 1.0, np.inf).astype(np.float32)

    def _join(self, parts: dict[str, "ActionCodec"]) -> None:
        if not parts or len(parts) < len(list(walk(self.space))):
            raise UsageError(f"The action space {self.space} needs parts, whose dotted paths differ.")
        self.parts, self.bounded = parts, all(part.bounded for part in parts.values())
        self.choices = tuple(count for part in parts.values() for count in part.choices)
        self.unit_limit = np.concatenate([part.unit_limit for part in parts.values()])

    @property
    def options(self) -> int:
        """Of all discrete parts together, which is the width of a mask."""
        return sum(self.choices)

    @property
    def floats(self) -> int:
        return self.size - self.options

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one action in the policy's form."""
        return () if isinstance(self.space, Discrete) else (len(self.choices) + self.floats,)

    def split(self, actions: Any) -> Iterator[tuple["ActionCodec", Any]]:
        """Each part, with its columns of these [N, ...] arrays or tensors."""
        places = {False: 0, True: len(self.choices)}
        for part in self.parts.values():
            start = places[part.continuous]
            places[part.continuous] += len(part.choices) + part.floats
            yield part, actions[:, start : places[part.continuous]]

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """[N, ...] actions in the space's own shape, dtype and range. Dicts and tuples come as [N] objects."""
        if self.parts:
            rows = zip(*(part.to_env(columns) for part, columns in self.split(actions)), strict=True)
            return np.fromiter((nest(self.space, iter(row)) for row in rows), object, len(actions))
        if self.continuous:
            actions = self._middle + self._half_range * actions
            actions = actions if np.issubdtype(self.space.dtype, np.floating) else np.rint(actions)
            actions = np.minimum(np.maximum(actions, self._low), self._high)
        else:
            actions = actions + self._start
        return actions.astype(self.space.dtype, copy=False).reshape(len(actions), *(self.space.shape or ()))

    def from_env(self, leaves: Mapping[str, np.ndarray]) -> np.ndarray:
        """The inverse of `to_env`, from the [N, ...] values of each part by its path. A lone one is named ""."""
        if self.parts:
            parts = sorted(self.parts.items(), key=lambda each: each[1].continuous)
            columns = [part.from_env({"": leaves[path]}).reshape(len(leaves[path]), -1) for path, part in parts]
            return np.concatenate(columns, 1, dtype=np.float32 if self.floats else np.int64)
        actions = leaves[""].reshape(len(leaves[""]), -1)
        if not self.continuous:
            return (actions - self._start).astype(np.int64).reshape(-1, *self.shape)
        scaled = (actions - self._middle) / np.where(self._half_range > 0, self._half_range, 1)
        return scaled.clip(-self.unit_limit, self.unit_limit).astype(np.float32)

    def batched(self, actions: np.ndarray) -> Any:
        """What `to_env` gave, as a vector environment takes it."""
        if not self.parts:
            return actions
        empty: Any = create_empty_array(self.space, len(actions))
        return concatenate(self.space, actions, empty)

    def on_tensors(self, device: Any) -> Callable[[Any], Any]:
        """`to_env` for tensors on this device. Dicts and tuples then hold [N, ...] tensors."""
        import torch

        if self.parts:
            converts = {part: part.on_tensors(device) for part in self.parts.values()}
            return lambda actions: nest(self.space, (converts[part](columns) for part, columns in self.split(actions)))
        shape, dtype = self.space.shape or (), torch.from_numpy(np.zeros(0, self.space.dtype)).dtype
        if not self.continuous:
            start = torch.tensor(self._start.tolist(), device=device)
            return lambda actions: (actions.long() + start).reshape(-1, *shape).to(dtype)
        scaling = self._middle, self._half_range, self._low, self._high
        middle, half, low, high = (torch.tensor(each.astype(np.float32).tolist(), device=device) for each in scaling)

        def convert(actions: Any) -> Any:
            actions = middle + half * actions
            actions = actions if dtype.is_floating_point else actions.round()
            return actions.clamp(low, high).reshape(-1, *shape).to(dtype)

        return convert

    def random(self, count: int, mask: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """[count, ...] actions in the policy's form, uniform among those allowed."""
        scores, floats = np.split(rng.uniform(-1, 1, (count, self.size)), [self.options], axis=1)
        if self.continuous:
            return floats
        scores = scores if mask is None else np.where(mask, scores, -2)
        chosen = np.stack([part.argmax(1) for part in np.split(scores, np.cumsum(self.choices)[:-1], axis=1)], axis=1)
        return np.concatenate([chosen, floats], 1) if self.floats else chosen.reshape(count, *self.shape)

    def mask(self, masks: Any, count: int, *, listed: bool = False) -> np.ndarray:
        """[count, options] booleans. A mask is flat, or has an array for each discrete part in dicts and tuples."""
        if listed:
            masks = [self._flat_mask(one, 1)[0] if isinstance(one, tuple | Mapping) else one for one in masks]
        elif isinstance(masks, tuple | Mapping):
            masks = self._flat_mask(masks, count)
        flat = np.array(masks).reshape(count, -1)
        if flat.dtype != bool:
            if (odd := (flat != 0) & (flat != 1)).any():
                raise UsageError(f"{MASK_KEY} must be 1 for an allowed action and 0 for any other, got {flat[odd][0]}.")
            flat = flat.astype(bool)
        if flat.shape[1] != self.options:
            needs = f"{self.space} needs {self.options}, one an option"
            raise UsageError(f"{MASK_KEY} has {flat.shape[1]} entries; {needs}.")
        return flat

    def _flat_mask(self, mask: object, count: int) -> np.ndarray:
        return np.concatenate([np.reshape(part, (count, -1)) for part in _mask_parts(self.space, mask, count)], 1)


def _mask_parts(space: gym.Space, mask: object, count: int) -> list[Any]:
    """A part for which the mask has nothing is free."""
    if mask is None or isinstance(space, Box):
        return [np.ones((count, n), bool) for _, s in walk(space) if not isinstance(s, Box) for n in _choices_in(s)]
    if isinstance(mask, Mapping):
        parts = space.spaces if isinstance(space, Dict) else {}
        for key in mask.keys() - parts.keys():
            raise UsageError(f"{MASK_KEY} has a key {key!r} that the action space lacks. {suggest(str(key), parts)}")
        return [each for key, part in parts.items() for each in _mask_parts(part, mask.get(key), count)]
    if not isinstance(mask, tuple):
        return [mask]
    if isinstance(space, Tuple) and len(mask) == len(space) and not all(map(np.isscalar, mask)):
        return [each for pair in zip(space, mask, strict=True) for each in _mask_parts(*pair, count)]
    return list(mask)


def _choices_in(space: gym.Space) -> tuple[int, ...]:
    if isinstance(space, Discrete):
        return (int(space.n),)
    if isinstance(space, MultiDiscrete):
        return tuple(space.nvec.ravel().tolist())
    if isinstance(space, MultiBinary):
        return (2,) * int(np.prod(space.shape))
    raise UsageError(
        f"The action space is or holds a {type(space).__name__}. Use Discrete, MultiDiscrete, MultiBinary, Box, or a "
        "Dict or Tuple of those; gymnasium.wrappers.TransformAction can present it as one."
    )
