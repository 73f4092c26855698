"""Gymnasium spaces as lightrl sees them.

An observation is one array, or a flat dict of arrays whose keys are dotted paths ("arm.0.angle") into a Dict or Tuple.
An action is an index counted from 0, a row of such indices, or a row of floats in which -1 and 1 are the bounds.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from lightrl.errors import UsageError

Tree: TypeAlias = Any  # an array or tensor, or a mapping of them
MASK_KEY = "action_mask"
_HUGE_BOUND = 1e8  # beyond this a bound is a stand-in for infinity: float32 could not act finely inside it


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    if hasattr(tree, "items"):
        return {key: function(leaf, *(other[key] for other in others)) for key, leaf in tree.items()}
    return function(tree, *others)


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The leaves by name; a lone one is named ""."""
    return dict(tree.items()) if hasattr(tree, "items") else {"": tree}


def walk(space: gym.Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each space that is not a Dict or Tuple, with the keys that lead to it."""
    if isinstance(space, Dict | Tuple):
        for key, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from walk(part, (*path, key))
    else:
        yield path, space


class ObservationCodec:
    """Copies observations out of an environment: floats as float32, indices as int64 counted from 0."""

    def __init__(self, space: gym.Space) -> None:
        self.leaves: dict[str, gym.Space] = {}
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._starts: dict[str, Any] = {}
        for path, part in walk(space):
            if path == (MASK_KEY,):
                continue
            name = ".".join(map(str, path))
            self._paths[name] = path
            self.leaves[name] = self._standard_form(name, part)
            if np.any(getattr(part, "start", 0)):
                self._starts[name] = part.start
        if not self.leaves:
            raise UsageError(f"The observation space {space} holds nothing to observe.")
        self.nested = "" not in self.leaves

    @property
    def starts(self) -> dict[str, Any]:
        """Of the indices that do not count from 0."""
        return self._starts

    @staticmethod
    def _standard_form(name: str, space: gym.Space) -> gym.Space:
        if isinstance(space, Discrete):
            return Discrete(int(space.n))
        if isinstance(space, MultiDiscrete):
            return MultiDiscrete(space.nvec)
        if isinstance(space, MultiBinary):
            return Box(0.0, 1.0, space.shape, np.float32)
        if isinstance(space, Box):
            with np.errstate(over="ignore"):
                low, high = space.low.astype(np.float32), space.high.astype(np.float32)
            return space if space.dtype == np.uint8 else Box(low, high, space.shape, np.float32)
        raise UsageError(
            f"The observation {name + ' ' if name else ''}is a {type(space).__name__} space, which has no array form. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, or drop it with gymnasium.wrappers.FilterObservation."
        )

    def batch(self, observations: Any, count: int, *, listed: bool = False) -> Tree:
        """`count` observations as [count, ...] leaves, from a list of them or from a vector environment's batch."""
        leaves = {}
        for name, path in self._paths.items():
            space = self.leaves[name]
            try:
                values = [follow_path(one, path) for one in observations] if listed else follow_path(observations, path)
                leaf = np.array(values, dtype=space.dtype).reshape(count, *(space.shape or ()))
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise UsageError(
                    f"The observation {name + ' ' if name else ''}does not fit its space, of shape {space.shape} "
                    f"({type(error).__name__}: {error}). `lightrl check --env` tests an environment."
                ) from error
            leaves[name] = leaf - self._starts[name] if name in self._starts else leaf
        return leaves if self.nested else leaves[""]


def follow_path(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        value = value[key]
    return value


class ActionCodec:
    """Turns the policy's actions into the environment's own.

    Attributes:
        choices: the number of options in each discrete part; empty for continuous actions.
        size: the number of floats in a continuous action, or of options in all discrete parts together.
        bounded: whether every continuous dimension has usable bounds. One that has none is passed on unscaled.
    """

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.continuous = isinstance(space, Box)
        self.choices: tuple[int, ...] = ()
        if isinstance(space, Box):
            self._low, self._high = space.low.ravel(), space.high.ravel()
            usable = (np.abs(self._low.astype(float)) < _HUGE_BOUND) & (np.abs(self._high.astype(float)) < _HUGE_BOUND)
            low, high = np.where(usable, self._low, -1.0), np.where(usable, self._high, 1.0)
            self._middle, self._half_range = (high + low) / 2, (high - low) / 2
            self.bounded = bool(usable.all())
            self.unit_limit = np.where(usable, 1.0, np.inf).astype(np.float32)
            self.size = low.size
            return
        if isinstance(space, Discrete):
            self.choices = (int(space.n),)
        elif isinstance(space, MultiDiscrete):
            self.choices = tuple(space.nvec.ravel().tolist())
        elif isinstance(space, MultiBinary):
            self.choices = (2,) * int(np.prod(space.shape))
        else:
            raise UsageError(
                f"The action space is a {type(space).__name__}. Use Discrete, MultiDiscrete, MultiBinary or Box; "
                "gymnasium.wrappers.TransformAction can present it as one of those."
            )
        self.size = sum(self.choices)
        self._start = np.ravel(getattr(space, "start", 0))

    @property
    def scaling(self) -> tuple[np.ndarray, ...]:
        """Each continuous dimension's middle, half range and two bounds."""
        return self._middle, self._half_range, self._low, self._high

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """[N, ...] actions in the space's own shape, dtype and range."""
        if self.continuous:
            actions = self._middle + self._half_range * actions
            actions = actions if np.issubdtype(self.space.dtype, np.floating) else np.rint(actions)
            actions = np.minimum(np.maximum(actions, self._low), self._high)
        else:
            actions = actions + self._start
        return actions.astype(self.space.dtype, copy=False).reshape(len(actions), *(self.space.shape or ()))

    def features(self, actions: np.ndarray) -> np.ndarray:
        """[N, size] floats for a network to read: one-hot choices, or the clipped continuous action."""
        if self.continuous:
            return np.clip(actions, -self.unit_limit, self.unit_limit)
        one_hot = np.zeros((len(actions), self.size), np.float32)
        if actions.ndim == 1:
            one_hot[np.arange(len(actions)), actions] = 1.0
        else:
            np.put_along_axis(one_hot, actions + np.cumsum((0, *self.choices[:-1])), 1.0, axis=1)
        return one_hot

    def mask(self, masks: Any, count: int, *, listed: bool = False) -> np.ndarray:
        """[count, size] booleans. A mask is flat, or a tuple with an array for each discrete part."""
        if listed:
            masks = [np.concatenate([np.ravel(p) for p in one]) if isinstance(one, tuple) else one for one in masks]
        elif isinstance(masks, tuple):
            masks = np.concatenate(masks, axis=1)
        flat = np.array(masks, dtype=bool).reshape(count, -1)
        if flat.shape[1] != self.size:
            raise UsageError(f"{MASK_KEY} has {flat.shape[1]} entries; {self.space} needs {self.size}, one an option.")
        return flat


@dataclass
class Spaces:
    """One environment's spaces, and whether it supplies action masks."""

    observation: gym.Space
    action: gym.Space
    masked: bool = False

    def __post_init__(self) -> None:
        self.observations = ObservationCodec(self.observation)
        self.actions = ActionCodec(self.action)
        self.mask_in_observation = isinstance(self.observation, Dict) and MASK_KEY in self.observation.spaces
        self.masked = self.masked or self.mask_in_observation
        if self.masked and self.actions.continuous:
            raise UsageError(f"The environment gives an {MASK_KEY}, but masks need discrete actions, not a Box.")

    def __str__(self) -> str:
        return (
            f"observations {_brief(self.observation)} and actions {_brief(self.action)}" + " with masks" * self.masked
        )

    def fits(self, other: "Spaces") -> bool:
        """Whether one network serves both. Bounds of observations may differ."""

        def outline(spaces: Spaces) -> list[Any]:
            leaves = spaces.observations.leaves.items()
            return [(name, leaf.shape, leaf.dtype) if isinstance(leaf, Box) else (name, leaf) for name, leaf in leaves]

        return (outline(self), self.action, self.masked) == (outline(other), other.action, other.masked)

    def to_plain(self) -> dict[str, Any]:
        return {"observation": _describe(self.observation), "action": _describe(self.action), "masked": self.masked}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Spaces":
        return cls(_rebuild(plain["observation"]), _rebuild(plain["action"]), plain["masked"])


def _brief(space: gym.Space) -> str:
    if isinstance(space, Dict):
        return "{" + ", ".join(f"{key}: {_brief(part)}" for key, part in space.spaces.items()) + "}"
    if isinstance(space, Tuple):
        return "(" + ", ".join(map(_brief, space.spaces)) + ")"
    return f"Box({', '.join(map(str, space.shape))})" if isinstance(space, Box) else " ".join(str(space).split())


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"kind": "Dict", "parts": [[key, _describe(part)] for key, part in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"kind": "Tuple", "parts": [_describe(part) for part in space.spaces]}
    if isinstance(space, MultiBinary):
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}
    if isinstance(space, MultiDiscrete):
        arrays = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"kind": "MultiDiscrete", **arrays, "dtype": np.dtype(space.dtype).name}
    low, high = (np.unique(b).tolist() if len(np.unique(b)) == 1 else b.tolist() for b in (space.low, space.high))
    return {"kind": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": space.dtype.name}


def _rebuild(plain: Mapping[str, Any]) -> gym.Space:
    match plain["kind"]:
        case "Dict":
            return Dict([(key, _rebuild(part)) for key, part in plain["parts"]])
        case "Tuple":
            return Tuple([_rebuild(part) for part in plain["parts"]])
        case "MultiBinary":
            return MultiBinary(plain["n"])
        case "Discrete":
            return Discrete(plain["n"], start=plain["start"], dtype=plain["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(plain["nvec"], start=plain["start"], dtype=plain["dtype"])
    shape, dtype = tuple(plain["shape"]), plain["dtype"]
    low, high = (np.resize(np.array(plain[bound], dtype), shape) for bound in ("low", "high"))
    return Box(low, high, shape, dtype)
