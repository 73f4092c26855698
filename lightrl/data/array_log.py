"""Data sets in .npz and HDF5 files: padded episodes as `lightrl record` writes them, or flat arrays as in D4RL."""

import importlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from lightrl.aliases import Plain
from lightrl.config import checks
from lightrl.data.logs import Leaves, Log, Masks, Steps
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.envs.step import take_rows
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
_DESCRIPTION = "lightrl.json"
SUFFIXES = (".npz", ".hdf5", ".h5")


def write_npz(path: Path, arrays: Mapping[str, np.ndarray], spaces: Spaces, env: Plain | None) -> None:
    """The spaces and the environment's name go in the archive's comment, so that it holds only arrays of episodes."""
    with files.replacing(path) as draft:
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        comment = json.dumps({"lightrl": {"spaces": spaces.to_plain(), "env": env}}).encode()
        with zipfile.ZipFile(draft, "a") as archive:
            if len(comment) < 2**16:
                archive.comment = comment
            else:
                archive.writestr(_DESCRIPTION, comment)


class ArrayLog(Log):
    """`time_limit` is the step at which its episodes were cut, if the user has said so."""

    def __init__(self, path: Path, time_limit: int | None) -> None:
        self.path, self.notices, self._time_limit = path, [], time_limit
        self._is_npz = path.suffix.lower() == ".npz"
        sizes, description = self._survey_npz() if self._is_npz else self._survey_hdf5()
        self._names = {name: key for key in sizes if (name := _our_name(key))}
        size = sum(sizes[key] for key in self._names.values())
        checks.fits_in_memory(f"The data set {path.name}", size, "Save fewer episodes, or smaller observations.")
        kinds = {name.partition("/")[0] for name in self._names}
        for name in ("observation", "action"):
            if name not in kinds:
                raise UsageError(f"{path.name} has no array {name!r} or {_NAMES[name][0]!r}. Save it under that key.")
        self.has_rewards = "reward" in kinds
        tells_ends = "terminated" in kinds or ("done" in kinds and ("truncated" in kinds or time_limit is not None))
        if self.has_rewards and not tells_ends:
            raise UsageError(
                f"{path.name} does not tell terminations from time limits. Save 'terminals', true where the task "
                "itself ended, and 'timeouts', true where an episode was cut. Beside 'dones', the data set's "
                "max_episode_steps is enough."
            )
        self.lacks_timeouts = time_limit is None and not kinds & {"truncated", "done", "valid", "next_observation"}
        arrays = self._arrays()
        if not self._is_npz:
            self.identity = str([(name, zlib.crc32(np.ascontiguousarray(each).data)) for name, each in arrays.items()])
        steps = self._steps(arrays, time_limit)
        self.frames, self.is_masked = len(steps.reward), steps.masks is not None
        self.are_spaces_guessed = not description.startswith(b'{"lightrl"')
        if self.are_spaces_guessed:
            seen, reached = steps.observation, steps.next_observation
            self.observation_space = _joined({key: _observations_like(seen[key], reached[key]) for key in seen})
            self.action_space = _joined({key: _actions_like(each) for key, each in steps.action.items()})
            if steps.masks is not None and isinstance(self.action_space, Discrete):
                self.action_space = Discrete(steps.masks.before.shape[1])
        else:
            described = json.loads(description)["lightrl"]
            spaces, self.env = Spaces.from_plain(described["spaces"]), described["env"]
            self.observation_space, self.action_space = spaces.observation, spaces.action

    def _survey_npz(self) -> tuple[dict[str, int], bytes]:
        """The size of each array, and what `write_npz` said of them."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                members = archive.infolist()
                description = archive.read(_DESCRIPTION) if _DESCRIPTION in archive.namelist() else archive.comment
        except (OSError, zipfile.BadZipFile) as error:
            raise UsageError(f"Cannot read {self.path} as an .npz file ({error}).") from error
        self.identity = str([(each.filename, each.CRC) for each in members])
        return {each.filename.removesuffix(".npy"): each.file_size for each in members}, description

    def _survey_hdf5(self) -> tuple[dict[str, int], bytes]:
        found: dict[str, Any] = {}
        with self._opened() as file:
            file.visititems(found.__setitem__)
            return {key: each.nbytes for key, each in found.items() if hasattr(each, "nbytes")}, b""

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            if self._is_npz:
                opened = np.load(self.path, allow_pickle=False)
            else:
                checks.installed("An HDF5 file", "minari", "h5py")
                h5py = importlib.import_module("h5py")
                opened = h5py.File(self.path, "r", locking=False)  # locks fail on some shared and read-only disks
            with opened as file:
                yield file
        except (OSError, RuntimeError, KeyError) as error:
            raise UsageError(f"Cannot read {self.path} ({error}).") from error

    def read(self, time_limit: int | None = None) -> Iterator[Steps]:
        steps = self._steps(self._arrays(), self._time_limit or time_limit)
        starts = np.flatnonzero(np.diff(steps.episode, prepend=-1))
        at_once = max(_BYTES_AT_ONCE // sum(leaf[0].nbytes for leaf in steps.observation.values()), 1)
        edges = [*starts[np.unique(starts // at_once, return_index=True)[1]], len(steps.reward)]
        for start, end in pairwise(edges):
            yield take_rows(steps, slice(start, end))

    def _steps(self, arrays: dict[str, np.ndarray], time_limit: int | None) -> Steps:
        if "valid" in arrays:
            valid = arrays.pop("valid") != 0
            arrays = {name: each[valid] for name, each in arrays.items()}
            episode = valid.nonzero()[0]
        else:
            episode = np.zeros(_rows(arrays), int)
        if not len(episode):
            raise UsageError(f"The data set {self.path.name} is empty. Record at least one episode.")
        reward, *flags = (self._column(arrays, name) for name in ("reward", "terminated", "truncated"))
        terminated, truncated = (each != 0 for each in flags)
        if "terminated" not in arrays:
            terminated = (self._column(arrays, "done") != 0) & ~truncated
        ends = terminated | truncated | (np.diff(episode, append=-1) != 0)
        if time_limit is not None:
            rows = np.arange(len(ends))
            since_an_end = rows - np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
            is_at_limit = (since_an_end + 1) % time_limit == 0
            ends |= is_at_limit
            if not {"terminated", "truncated"} & arrays.keys():
                terminated &= ~is_at_limit
        seen, reached = _leaves(arrays, "observation"), _leaves(arrays, "next_observation")
        is_known = bool(reached)
        if is_known:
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
            masks = Masks(mask, arrays.get(f"next_{MASK_KEY}", np.roll(mask, -1, 0).astype(bool) | ends[:, None]))
        cut = ends & ~terminated
        steps = Steps(seen, _leaves(arrays, "action"), reward, terminated, cut, reached, episode, masks)
        if is_known:
            return steps
        # What the last step before a time limit led to was not logged. It goes, and the step before ends the episode.
        if cut.all():
            raise UsageError(f"No step of {self.path.name} has a next observation. Add next_observations.")
        return take_rows(steps._replace(truncated=np.roll(cut, -1) & ~ends), ~cut)

    def _arrays(self) -> dict[str, np.ndarray]:
        names, arrays = self._names, {}
        with self._opened() as file:
            for name, key in names.items():
                try:
                    arrays[name] = np.asarray(file[key])
                except (ValueError, zipfile.BadZipFile, zlib.error) as error:
                    problem = f"Cannot read {key} in {self.path.name} ({error})."
                    raise UsageError(f"{problem} Save arrays of numbers.") from error
        leading = 2 if "valid" in arrays else 1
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
        values = arrays.get(name, np.zeros(_rows(arrays)))
        if values.size != len(values):
            raise UsageError(
                f"{self._names[name]} in {self.path.name} must have one value a step, and has {values.shape[1:]}. "
                "Padded episodes need an array 'valid'."
            )
        return values.ravel()


def _rows(arrays: dict[str, np.ndarray]) -> int:
    return len(next(iter(arrays.values())))


def _our_name(key: str) -> str | None:
    kind, slash, rest = key.partition("/")
    return f"{_OURS[kind]}{slash}{rest.replace('/', '.')}" if kind in _OURS else None


def _leaves(arrays: dict[str, np.ndarray], kind: str) -> Leaves:
    return {name.partition("/")[2]: each for name, each in arrays.items() if name.partition("/")[0] == kind}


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
        counts = high - low + 1
        return Discrete(counts.item(), start=low.item()) if low.size == 1 else MultiDiscrete(counts, start=low)
    bound = max(np.ceil(np.abs(values[np.isfinite(values)]).max(initial=0) - 1e-4), 1)
    return Box(-bound, bound, values.shape[1:] or (1,), np.float32)
