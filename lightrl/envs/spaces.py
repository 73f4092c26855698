"""Gymnasium spaces as lightrl sees them.

An observation is one array, or a flat dict of arrays whose keys are dotted paths ("arm.0.angle") into a Dict or Tuple.
"""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from lightrl.aliases import Plain, StateDict
from lightrl.envs.actions import MASK_KEY as MASK_KEY
from lightrl.envs.actions import ActionCodec, SpacePath, walk
from lightrl.envs.padding import Limits, Padded
from lightrl.errors import UsageError
from lightrl.runtime import notes

Tree: TypeAlias = Any  # an array or tensor, or a mapping of them
_USUAL_LIMITS = Limits()
_FLAGS = ("on_device", "only_clips")  # of `Spaces`, stored only if they are true


def map_leaves(function: Callable[..., object], tree: Tree, *others: Tree) -> Tree:
    if hasattr(tree, "items"):
        return {key: function(leaf, *(other[key] for other in others)) for key, leaf in tree.items()}
    return function(tree, *others)


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The leaves by name; a lone one is named ""."""
    return dict(tree.items()) if hasattr(tree, "items") else {"": tree}


def is_under(name: str, keys: tuple[str, ...]) -> bool:
    """Whether a leaf is one of these dotted keys, or lies within one."""
    return any(f"{name}.".startswith(f"{key}.") for key in keys)


class ObservationCodec:
    """Copies observations out of an environment: floats as float32, indices as int64 counted from 0.

    Args:
        reads: given a dotted path, whether it is read at all.
        exact: keep float64 as it is.

    Attributes:
        leaves: the space of each array that it gives.
        paths: the keys that lead to each in the environment's own observation.
        starts: of the indices that do not count from 0.
        padded: the Sequence and Graph spaces, each of which gives several.
    """

    padded: Mapping[SpacePath, Padded] = {}

    def __init__(
        self,
        space: gym.Space,
        limits: Limits = _USUAL_LIMITS,
        reads: Callable[[str], bool] = lambda _: True,
        exact: bool = False,
    ) -> None:
        self.leaves: dict[str, gym.Space] = {}
        self.paths: dict[str, SpacePath] = {}
        self.starts: dict[str, Any] = {}
        for path, part in walk(space):
            name = ".".join(map(str, path))
            if path[:1] == (MASK_KEY,) or not reads(name):
                continue
            if isinstance(part, Sequence | Graph):
                self.padded = {**self.padded, path: Padded(name, part, limits, _codec_of_elements)}
            new = self.padded[path].leaves if path in self.padded else {name: self._standard_form(name, part)}
            new = {name: part} if exact and isinstance(part, Box) and part.dtype == np.float64 else new
            if taken := new.keys() & self.paths.keys():
                clash = f"clashes with {self.paths[min(taken)]}, since nested keys are joined by dots"
                raise UsageError(f"The observation's key {path} {clash}. Rename it.")
            if path and not name:
                raise UsageError(f"The observation's key {path} is empty. Rename it.")
            self.paths |= dict.fromkeys(new, path)
            self.leaves |= new
            if np.any(getattr(part, "start", 0)):
                self.starts[name] = part.start
        if not self.leaves:
            raise UsageError(f"The observation space {space} holds nothing to observe.")
        self.nested = "" not in self.leaves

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
            "Use Box, Discrete, MultiDiscrete, MultiBinary, Sequence or Graph, or drop it with "
            "gymnasium.wrappers.FilterObservation."
        )

    @cached_property
    def _fits(self) -> list["_LeafFit"]:
        paths = {name: path for name, path in self.paths.items() if path not in self.padded}
        return [_LeafFit(name, path, self.leaves[name], self.starts.get(name)) for name, path in paths.items()]

    def __getstate__(self) -> StateDict:
        return {name: value for name, value in vars(self).items() if name != "_fits"}

    def __setstate__(self, saved: StateDict) -> None:
        vars(self).update({name.lstrip("_"): value for name, value in saved.items()})  # two were private in format 2

    def batch(self, observations: Any, count: int, *, listed: bool = False, strict: bool = False) -> Tree:
        """`count` observations as [count, ...] leaves, from a list of them or from a vector environment's batch.

        With `strict`, what would be warned of is refused, and so is a NaN.
        """
        leaves = {fit.name: fit(observations, count, listed, strict) for fit in self._fits}
        for path, padded in self.padded.items():
            try:
                values = [follow_path(one, path) for one in observations] if listed else follow_path(observations, path)
                leaves |= padded.batch(values, strict)
            except (KeyError, IndexError, TypeError, ValueError) as error:
                if isinstance(error, UsageError):
                    raise
                what = f"The observation {'.'.join(map(str, path))}".strip()
                raise Misfit(f"{what} does not fit its space ({type(error).__name__}: {error}).") from error
        return leaves if self.nested else leaves[""]

    def count(self, observations: object) -> int:
        """Of those in a vector environment's batch."""
        try:
            return len(follow_path(observations, next(iter(self.paths.values()))))
        except (KeyError, IndexError, TypeError) as error:
            raise Misfit(f"The observations are not a batch ({type(error).__name__}: {error}).") from error

    def warn_of_unknown_keys(self, observation: object, path: SpacePath = ()) -> None:
        if not isinstance(observation, Mapping) or path in self.padded:
            return
        for key, part in observation.items():
            if any(known[: len(path) + 1] == (*path, key) for known in self.paths.values()):
                self.warn_of_unknown_keys(part, (*path, key))
            elif (*path, key) != (MASK_KEY,):
                name = ".".join(map(str, (*path, key)))
                message = f"The observation has a key {name!r} that its space lacks, so the agent never sees it."
                notes.warn(f"key {name}", message)


def _codec_of_elements(space: gym.Space) -> ObservationCodec:
    if (codec := ObservationCodec(space)).padded:
        raise UsageError("A Sequence or a Graph cannot hold another. Put them side by side in a Dict.")
    return codec


class _LeafFit:
    """Takes one leaf out of observations. Whatever it would have to reshape, round or wrap is refused or warned of."""

    def __init__(self, name: str, path: SpacePath, space: Any, start: Any) -> None:
        self.name, self.path, self.start = name, path, start
        self.shape, self.dtype = space.shape or (), np.dtype(space.dtype)
        is_index = not isinstance(space, Box)
        self.choices = np.uint64(space.n if isinstance(space, Discrete) else space.nvec) if is_index else None
        self._warned: set[str] = set()

    def __call__(self, observations: Any, count: int, listed: bool, strict: bool) -> np.ndarray:
        try:
            if self.path and listed:
                observations = [follow_path(one, self.path) for one in observations]
            elif self.path:
                observations = follow_path(observations, self.path)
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

    def _alone(self, observation: object) -> np.ndarray:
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


def follow_path(value: Any, path: SpacePath) -> Any:
    for key in path:
        value = value[key]
    return value


@dataclass
class Spaces:
    """One environment's spaces, whether it supplies action masks, and how a method reads them.

    Attributes:
        on_device: whether they are those of a simulator that gives tensors.
        only_clips: whether the bounds of the actions are a limit for safety, to which they are not scaled.
        observations: what a policy sees, which leaves out the `privileged_keys`.
        privileged: what only critics see, if anything.
    """

    observation: gym.Space
    action: gym.Space
    masked: bool = False
    on_device: bool = False
    limits: Limits = _USUAL_LIMITS
    privileged_keys: tuple[str, ...] = ()
    action_bound: float | None = None
    exact: bool = False  # for a recording, whose float64 observations stay so
    only_clips: bool = False

    def __post_init__(self) -> None:
        keys, space = self.privileged_keys, self.observation
        self.observations = ObservationCodec(space, self.limits, lambda name: not is_under(name, keys), self.exact)
        self.actions = ActionCodec(self.action, self.action_bound, self.only_clips)
        self.mask_in_observation = isinstance(self.observation, Dict) and MASK_KEY in self.observation.spaces
        self.masked = self.masked or self.mask_in_observation
        if self.masked and self.actions.continuous:
            raise UsageError(f"The environment gives an {MASK_KEY}, but masks need discrete actions, not a Box.")

    def __str__(self) -> str:
        masks = " with masks" if self.masked else ""
        return f"observations {_brief(self.observation)} and actions {_brief(self.action)}{masks}"

    @cached_property
    def privileged(self) -> ObservationCodec | None:
        keys = self.privileged_keys
        return ObservationCodec(self.observation, self.limits, lambda name: is_under(name, keys)) if keys else None

    def read_like(self, other: "Spaces") -> "Spaces":
        return replace(self, limits=other.limits, privileged_keys=other.privileged_keys, exact=False)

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
            described = (f"{each} of {each.dtype}".removesuffix(" of None") for each in (self.action, other.action))
            before, now = (" ".join(each.split()) for each in described)
            return f"the actions were {before} and are {now}"
        if self.masked != other.masked:
            return "there were action masks, and now there are none" if self.masked else "the action masks are new"
        return None

    def to_plain(self) -> Plain:
        plain = {"observation": _describe(self.observation), "action": _describe(self.action), "masked": self.masked}
        return plain | {name: True for name in _FLAGS if getattr(self, name)}

    @classmethod
    def from_plain(cls, plain: Plain) -> "Spaces":
        flags = {name: plain.get(name, False) for name in _FLAGS}
        return cls(_rebuild(plain["observation"]), _rebuild(plain["action"]), plain["masked"], **flags)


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
    if isinstance(space, Sequence):
        return f"Sequence({_brief(space.feature_space)})"
    if isinstance(space, Graph):
        return f"Graph({_brief(space.node_space)}, {space.edge_space and _brief(space.edge_space)})"
    return f"Box({', '.join(map(str, space.shape))})" if isinstance(space, Box) else " ".join(str(space).split())


def _describe(space: Any) -> Plain:
    if isinstance(space, Dict):
        return {"kind": "Dict", "parts": [[key, _describe(part)] for key, part in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"kind": "Tuple", "parts": [_describe(part) for part in space.spaces]}
    if isinstance(space, Sequence):
        return {"kind": "Sequence", "element": _describe(space.feature_space), "stack": space.stack}
    if isinstance(space, Graph):
        edge = None if space.edge_space is None else _describe(space.edge_space)
        return {"kind": "Graph", "node": _describe(space.node_space), "edge": edge}
    if isinstance(space, MultiBinary):
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": space.dtype.name}
    if isinstance(space, MultiDiscrete):
        arrays = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"kind": "MultiDiscrete", **arrays, "dtype": np.dtype(space.dtype).name}
    low, high = (np.unique(b).tolist() if len(np.unique(b)) == 1 else b.tolist() for b in (space.low, space.high))
    return {"kind": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": space.dtype.name}


def _rebuild(plain: Plain) -> Any:
    match plain["kind"]:
        case "Dict":
            return Dict([(key, _rebuild(part)) for key, part in plain["parts"]])
        case "Tuple":
            return Tuple([_rebuild(part) for part in plain["parts"]])
        case "Sequence":
            return Sequence(_rebuild(plain["element"]), stack=plain["stack"])
        case "Graph":
            return Graph(_rebuild(plain["node"]), plain["edge"] and _rebuild(plain["edge"]))
        case "MultiBinary":
            return MultiBinary(plain["n"])
        case "Discrete":
            return Discrete(plain["n"], start=plain["start"], dtype=plain["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(plain["nvec"], start=plain["start"], dtype=plain["dtype"])
    shape, dtype = tuple(plain["shape"]), plain["dtype"]
    low, high = (np.resize(np.array(plain[bound], dtype), shape) for bound in ("low", "high"))
    return Box(low, high, shape, dtype)
