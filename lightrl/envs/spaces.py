"""Gymnasium spaces as lightrl sees them.

An observation is one array, or a flat dict of arrays whose keys are dotted paths ("arm.0.angle") into a Dict or Tuple.
An action is an index counted from 0, a row of such indices, or a row of floats in which -1 and 1 are the bounds.
"""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from lightrl.errors import UsageError
from lightrl.runtime import notes

Tree: TypeAlias = Any  # an array or tensor, or a mapping of them
MASK_KEY = "action_mask"
MAX_DEPTH = 64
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
    if len(path) > MAX_DEPTH:
        raise UsageError(f"The observation space is nested more than {MAX_DEPTH} deep. Flatten it.")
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
            if name in self._paths or (path and not name):
                clash = (
                    f"clashes with {self._paths[name]}, since nested keys are joined by dots" if name else "is empty"
                )
                raise UsageError(f"The observation's key {path} {clash}. Rename it.")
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

    @cached_property
    def _fits(self) -> list["_LeafFit"]:
        return [_LeafFit(name, path, self.leaves[name], self._starts.get(name)) for name, path in self._paths.items()]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_fits"}

    def batch(self, observations: Any, count: int, *, listed: bool = False, strict: bool = False) -> Tree:
        """`count` observations as [count, ...] leaves, from a list of them or from a vector environment's batch.

        With `strict`, what would be warned of is refused, and so is a NaN.
        """
        leaves = {fit.name: fit(observations, count, listed, strict) for fit in self._fits}
        return leaves if self.nested else leaves[""]

    def warn_of_unknown_keys(self, observation: Any, path: tuple[Any, ...] = ()) -> None:
        for key, part in observation.items() if isinstance(observation, Mapping) else ():
            if any(known[: len(path) + 1] == (*path, key) for known in self._paths.values()):
                self.warn_of_unknown_keys(part, (*path, key))
            elif (*path, key) != (MASK_KEY,):
                name = ".".join(map(str, (*path, key)))
                notes.warn(
                    f"key {name}",
                    f"The observation has a key {name!r} that its space lacks, so the agent never sees it.",
                )


class _LeafFit:
    """Takes one leaf out of observations. Whatever it would have to reshape, round or wrap is refused or warned of."""

    def __init__(self, name: str, path: tuple[Any, ...], space: Any, start: Any) -> None:
        self.name, self.path, self.start = name, path, start
        self.shape, self.dtype = space.shape or (), np.dtype(space.dtype)
        self.choices = (
            None if isinstance(space, Box) else np.uint64(space.n if isinstance(space, Discrete) else space.nvec)
        )
        self._warned: set[str] = set()

    def __call__(self, observations: Any, count: int, listed: bool, strict: bool) -> np.ndarray:
        try:
            if self.path:
                observations = (
                    [follow_path(one, self.path) for one in observations]
                    if listed
                    else follow_path(observations, self.path)
                )
            leaf = np.array(observations)
        except (KeyError, IndexError, TypeError, RuntimeError) as error:
            self._refuse(f"an array of shape {self.shape}", f"{type(error).__name__}: {error}")
        except ValueError:  # they differ in shape, which may be only by axes of size 1
            leaf = np.concatenate([self._reshaped(self._alone(one), 1, strict) for one in observations])
        if leaf.shape != (count, *self.shape):
            leaf = self._reshaped(leaf, count, strict)
        if leaf.dtype != self.dtype:
            leaf = self._cast(leaf, strict)
        if self.choices is not None:
            leaf = leaf if self.start is None else leaf - self.start
            if (outside := leaf.view(np.uint64) >= self.choices).any():  # a negative index is then a huge one
                first = np.broadcast_to(self.start if self.start is not None else 0, leaf.shape)[outside][0]
                last = first + int(np.broadcast_to(self.choices, leaf.shape)[outside][0]) - 1
                self._refuse(f"an index from {first} to {last}", f"{leaf[outside][0] + first}, which is outside that")
        elif strict and not np.isfinite(leaf).all():
            self._refuse("finite numbers", "NaN or infinity")
        return leaf

    def _alone(self, observation: Any) -> np.ndarray:
        try:
            return np.array([observation])
        except ValueError:
            self._refuse(f"an array of shape {self.shape}", "rows of unequal length")

    def _reshaped(self, leaf: np.ndarray, count: int, strict: bool) -> np.ndarray:
        came = leaf.shape[1:] if leaf.shape[:1] == (count,) else leaf.shape
        sides, wanted = ([side for side in shape if side != 1] for shape in (came, self.shape))
        if leaf.size != count * math.prod(self.shape) or (sides != wanted and min(len(sides), len(wanted)) > 1):
            self._refuse(f"shape {self.shape}", f"shape {came}")
        if sides != wanted:
            self._warn(f"shape {self.shape}", f"shape {came}", "It is reshaped row by row.", strict)
        return leaf.reshape(count, *self.shape)

    def _cast(self, leaf: np.ndarray, strict: bool) -> np.ndarray:
        if leaf.dtype.kind == "O" and all(isinstance(each, Real | np.bool_) for each in leaf.flat):
            leaf = leaf.astype(float)
        if leaf.dtype.kind not in "biuf":
            self._refuse("numbers", reprlib.repr(leaf.flat[0]) if leaf.size else str(leaf.dtype))
        if self.dtype.kind == "f" and (leaf.dtype.kind not in "iu" or leaf.itemsize < 4):
            return leaf.astype(self.dtype)
        with np.errstate(invalid="ignore"):
            cast = leaf.astype(self.dtype)
        if (changed := cast != leaf).any():
            if self.dtype.kind == "f":
                self._warn("numbers that float32 can hold", str(leaf[changed][0]), "It is rounded.", False)
            elif self.choices is not None:
                self._refuse("whole numbers", str(leaf[changed][0]))
            elif (outside := ~((leaf > -1) & (leaf < 256))).any():
                self._refuse("uint8 values, from 0 to 255", str(leaf[outside][0]))
            else:
                self._warn("uint8 values, which are whole", str(leaf[changed][0]), "Its fraction is dropped.", strict)
        return cast

    def _misfit(self, expected: str, came: str) -> str:
        what = f"The observation {self.name}".strip()
        return f"{what} does not fit its space: expected {expected}, got {came}."

    def _refuse(self, expected: str, came: str) -> NoReturn:
        raise Misfit(self._misfit(expected, came))

    def _warn(self, expected: str, came: str, effect: str, strict: bool) -> None:
        if strict:
            self._refuse(expected, came)
        if effect not in self._warned:
            self._warned.add(effect)
            notes.warn(f"{self.name}: {effect}", f"{self._misfit(expected, came)} {effect}")


class Misfit(UsageError):
    def __init__(self, finding: str) -> None:
        super().__init__(f"{finding} Mend the one or the other; `lightrl check --env` tests an environment.")
        self.finding = finding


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

    def random(self, count: int, mask: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """[count, ...] actions in the policy's form, uniform among those allowed."""
        scores = rng.uniform(-1, 1, (count, self.size))
        if self.continuous:
            return scores
        scores = scores if mask is None else np.where(mask, scores, -2)
        chosen = np.stack([part.argmax(1) for part in np.split(scores, np.cumsum(self.choices)[:-1], axis=1)], axis=1)
        return chosen[:, 0] if isinstance(self.space, Discrete) else chosen

    def mask(self, masks: Any, count: int, *, listed: bool = False) -> np.ndarray:
        """[count, size] booleans. A mask is flat, or a tuple with an array for each discrete part."""
        if listed:
            masks = [np.concatenate([np.ravel(p) for p in one]) if isinstance(one, tuple) else one for one in masks]
        elif isinstance(masks, tuple):
            masks = np.concatenate(masks, axis=1)
        flat = np.array(masks).reshape(count, -1)
        if flat.dtype != bool:
            if (odd := (flat != 0) & (flat != 1)).any():
                raise UsageError(f"{MASK_KEY} must be 1 for an allowed action and 0 for any other, got {flat[odd][0]}.")
            flat = flat.astype(bool)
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
        return self.difference(other) is None

    def difference(self, other: "Spaces") -> str | None:
        """What keeps one network from serving both, if anything. Bounds of observations may differ."""
        ours, theirs = self.observations.leaves, other.observations.leaves
        if list(ours) != list(theirs):
            return f"the observation's keys were {_keys(ours)} and are {_keys(theirs)}"
        for name in ours:
            if (before := _outline(ours[name])) != (now := _outline(theirs[name])):
                return f"{f'the observation {name}'.strip()} was {before} and is {now}"
        if self.action != other.action:
            before, now = (" ".join(f"{each} of {each.dtype}".split()) for each in (self.action, other.action))
            return f"the actions were {before} and are {now}"
        if self.masked != other.masked:
            return "there were action masks, and now there are none" if self.masked else "the action masks are new"
        return None

    def to_plain(self) -> dict[str, Any]:
        return {"observation": _describe(self.observation), "action": _describe(self.action), "masked": self.masked}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Spaces":
        return cls(_rebuild(plain["observation"]), _rebuild(plain["action"]), plain["masked"])


def _keys(leaves: Mapping[str, gym.Space]) -> str:
    return "none" if "" in leaves else ", ".join(leaves)


def _outline(leaf: Any) -> str:
    if isinstance(leaf, Box):
        return f"{leaf.dtype} of shape {leaf.shape}"
    return str(leaf) if isinstance(leaf, Discrete) else f"MultiDiscrete({leaf.nvec.tolist()})"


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
