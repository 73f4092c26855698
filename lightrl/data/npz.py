"""Data sets in .npz files: padded episodes as `lightrl record` writes them, or flat arrays as in D4RL."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from lightrl.config import checks
from lightrl.data.logs import Leaves, Log, Steps
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.errors import UsageError
from lightrl.storage import files

_NAMES = {  # ours, and those that others give them
    "observation": ("observations", "obs"),
    "next_observation": ("next_observations", "next_obs"),
    "action": ("actions",),
    "reward": ("rewards",),
    "terminated": ("terminals", "terminations"),
    "truncated": ("timeouts", "truncations"),
    "done": ("dones",),
    "valid": (),
    MASK_KEY: ("action_masks",),
    f"next_{MASK_KEY}": (),
}
_OURS = {other: name for name, others in _NAMES.items() for other in (name, *others)}
_BYTES_AT_ONCE = 2**24


def write_npz(path: Path, arrays: Mapping[str, np.ndarray], spaces: Spaces, env: dict[str, Any] | None) -> None:
    """The spaces and the environment's name go in the archive's comment, so that it holds only arrays of episodes."""
    with files.replacing(path) as draft:
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        comment = json.dumps({"lightrl": {"spaces": spaces.to_plain(), "env": env}}).encode()
        with zipfile.ZipFile(draft, "a") as archive:
            archive.comment = comment if len(comment) < 2**16 else b""


class NpzLog(Log):
    def __init__(self, path: Path) -> None:
        self.path, self.notices = path, []
        try:
            with zipfile.ZipFile(path) as archive:
                members, comment = archive.infolist(), archive.comment
        except (OSError, zipfile.BadZipFile) as error:
            raise UsageError(f"Cannot read {path} as an .npz file ({error}).") from error
        self._names = {name: key for each in members if (name := _our_name(key := each.filename.removesuffix(".npy")))}
        size = sum(each.file_size for each in members if each.filename.removesuffix(".npy") in self._names.values())
        checks.fits_in_memory(f"The data set {path.name}", size, "Save fewer episodes, or smaller observations.")
        self.identity = str([(each.filename, each.CRC) for each in members])
        steps = self._load()
        self.frames, self.is_masked = len(steps.reward), steps.masks is not None
        self.are_spaces_guessed = not comment.startswith(b'{"lightrl"')
        if self.are_spaces_guessed:
            self.observation_space = _joined(
                {key: _observations_like(each, steps.next_observation[key]) for key, each in steps.observation.items()}
            )
            self.action_space = _joined({key: _actions_like(each) for key, each in steps.action.items()})
            if steps.masks is not None and isinstance(self.action_space, Discrete):
                self.action_space = Discrete(steps.masks[0].shape[1])
        else:
            described = json.loads(comment)["lightrl"]
            spaces, self.env = Spaces.from_plain(described["spaces"]), described["env"]
            self.observation_space, self.action_space = spaces.observation, spaces.action

    def read(self) -> Iterator[Steps]:
        steps = self._load()
        starts = np.flatnonzero(np.diff(steps.episode, prepend=-1))
        at_once = max(_BYTES_AT_ONCE // sum(leaf[0].nbytes for leaf in steps.observation.values()), 1)
        edges = [*starts[np.unique(starts // at_once, return_index=True)[1]], len(steps.reward)]
        for start, end in pairwise(edges):
            yield _selected(steps, slice(start, end))

    def _load(self) -> Steps:
        arrays = self._arrays()
        reward = arrays["reward"]
        if "valid" in arrays:
            valid = arrays.pop("valid") != 0
            arrays = {name: each[valid] for name, each in arrays.items()}
            episode = valid.nonzero()[0]
        else:
            episode = np.zeros(len(reward), int)
        if not len(episode):
            raise UsageError(f"The data set {self.path.name} is empty. Record at least one episode.")
        reward, *flags = (self._column(arrays, name) for name in ("reward", "terminated", "truncated"))
        terminated, truncated = (each != 0 for each in flags)
        if "terminated" not in arrays:
            terminated = (self._column(arrays, "done") != 0) & ~truncated
        ends = terminated | truncated | (np.diff(episode, append=-1) != 0)
        seen, reached = _leaves(arrays, "observation"), _leaves(arrays, "next_observation")
        if is_known := bool(reached):
            if missing := seen.keys() - reached.keys():
                raise UsageError(f"{self.path.name} has no next_observation/{min(missing)}. Give every part, or none.")
            for key, leaf in seen.items():  # a reset that no flag marks
                if reached[key].shape != leaf.shape:
                    raise UsageError(f"In {self.path.name}, observations and next observations differ in shape.")
                jumps = reached[key][:-1].astype(leaf.dtype, copy=False) != leaf[1:]
                ends[:-1] |= jumps.reshape(len(jumps), leaf[0].size).any(1)
        else:
            reached = {key: np.roll(leaf, -1, 0) for key, leaf in seen.items()}
            for key, leaf in seen.items():
                reached[key][ends] = leaf[ends]
        if "valid" not in self._names:
            episode = np.cumsum(ends) - ends
        masks = None
        if (mask := arrays.get(MASK_KEY)) is not None:
            masks = mask, arrays.get(f"next_{MASK_KEY}", np.roll(mask, -1, 0).astype(bool) | ends[:, None])
        cut = ends & ~terminated
        steps = Steps(seen, _leaves(arrays, "action"), reward, terminated, cut, reached, episode, masks)
        if is_known:
            return steps
        # What the last step before a time limit led to was not logged. It goes, and the step before ends the episode.
        if cut.all():
            raise UsageError(f"No step of {self.path.name} has a next observation. Add next_observations.")
        return _selected(steps._replace(truncated=np.roll(cut, -1) & ~ends), ~cut)

    def _arrays(self) -> dict[str, np.ndarray]:
        names, arrays, kinds = self._names, {}, {name.partition("/")[0] for name in self._names}
        for name in ("observation", "action", "reward"):
            if name not in kinds:
                raise UsageError(
                    f"{self.path.name} has no array {name!r} or {_NAMES[name][0]!r}. Save it under that key."
                )
        if "terminated" not in kinds and not {"done", "truncated"} <= kinds:
            raise UsageError(
                f"{self.path.name} does not tell terminations from time limits. Save 'terminals', true where the task "
                "itself ended, and 'timeouts', true where an episode was cut."
            )
        with np.load(self.path, allow_pickle=False) as file:
            for name, key in names.items():
                try:
                    arrays[name] = file[key]
                except (ValueError, zipfile.BadZipFile) as error:
                    raise UsageError(
                        f"Cannot read {key} in {self.path.name} ({error}). Save arrays of numbers."
                    ) from error
        leading = 1 + ("valid" in arrays)
        first = next(name for name in arrays if name.startswith("action") and MASK_KEY not in name)
        for name, each in arrays.items():
            if each.dtype.kind not in "biuf" or each.ndim < leading:
                raise UsageError(
                    f"{names[name]} in {self.path.name} needs numbers for each step, and has {each.dtype}."
                )
            if each.shape[:leading] != arrays[first].shape[:leading]:
                lengths = [" x ".join(map(str, one.shape[:leading])) for one in (each, arrays[first])]
                raise UsageError(
                    f"In {self.path.name}, {names[name]} has the length {lengths[0]}, and {names[first]} {lengths[1]}. "
                    "Give every array one row for each step."
                )
        return arrays

    def _column(self, arrays: dict[str, np.ndarray], name: str) -> np.ndarray:
        values = arrays.get(name, np.zeros(len(arrays["reward"])))
        if values.size != len(values):
            raise UsageError(
                f"{self._names[name]} in {self.path.name} must have one value a step, and has {values.shape[1:]}. "
                "Padded episodes need an array 'valid'."
            )
        return values.ravel()


def _our_name(key: str) -> str | None:
    kind, slash, rest = key.partition("/")
    return f"{_OURS[kind]}{slash}{rest.replace('/', '.')}" if kind in _OURS else None


def _leaves(arrays: dict[str, np.ndarray], kind: str) -> Leaves:
    return {name.partition("/")[2]: each for name, each in arrays.items() if name.partition("/")[0] == kind}


def _selected(part: Any, rows: Any) -> Any:
    if isinstance(part, dict):
        return {key: each[rows] for key, each in part.items()}
    if isinstance(part, tuple):
        some = [_selected(each, rows) for each in part]
        return Steps(*some) if isinstance(part, Steps) else tuple(some)
    return None if part is None else part[rows]


def _joined(parts: dict[str, gym.Space]) -> gym.Space:
    return parts[""] if "" in parts else Dict(parts)


def _observations_like(values: np.ndarray, later: np.ndarray) -> gym.Space:
    if values.dtype == np.uint8 and values.ndim > 1:
        return Box(0, 255, values.shape[1:], np.uint8)
    if values.dtype.kind in "iu" and values.ndim == 1 and values.min() >= 0 and values.max() < 10_000:
        return Discrete(int(max(values.max(), later.max())) + 1)
    return Box(-np.inf, np.inf, values.shape[1:] or (1,), np.float32)


def _actions_like(values: np.ndarray) -> gym.Space:
    """Bounds are the nearest whole numbers beyond the values, as most environments' are."""
    if values.dtype.kind != "f":
        low, high = np.minimum(values.min(0), 0).astype(int), values.max(0).astype(int)
        return (
            Discrete((high - low).item() + 1, start=low.item())
            if low.size == 1
            else MultiDiscrete(high - low + 1, start=low)
        )
    bound = max(np.ceil(np.abs(values[np.isfinite(values)]).max(initial=0) - 1e-4), 1)
    return Box(-bound, bound, values.shape[1:] or (1,), np.float32)
