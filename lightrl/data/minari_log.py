"""Minari's data sets, read and written through its own library. Nothing is downloaded."""

import hashlib
import importlib
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Graph, Sequence, Text, Tuple

from lightrl.config import checks
from lightrl.data.logs import Leaves, Log, Masks, Steps, spaces_by_path
from lightrl.envs.actions import nest, walk
from lightrl.envs.spaces import MASK_KEY, Spaces, follow_path
from lightrl.errors import UsageError, suggest
from lightrl.storage import files

PREFIX = "minari:"
_EPISODES_AT_ONCE = 32
_NOT_STORED = ("next_", "state", "probs")


def _minari() -> ModuleType:
    checks.installed("A Minari data set", "minari", "minari", "h5py")
    return importlib.import_module("minari")


def _folder_of(name: str) -> Path:
    minari = _minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(name)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{name!r} is not a Minari id, which looks like me/demo-v0.") from error
    try:
        return minari.storage.datasets_root_dir.get_dataset_path(name)
    except OSError as error:
        raise UsageError(f"Cannot make Minari's folder ({error}). Name another in MINARI_DATASETS_PATH.") from error


class MinariLog(Log):
    def __init__(self, name: str, *, trust: bool) -> None:
        minari, folder = _minari(), _folder_of(name) / "data"
        if not folder.is_dir():
            known = suggest(name, minari.list_local_datasets())
            raise UsageError(
                f"There is no local Minari data set {name!r}. To fetch one, run: minari download {name}. {known}"
            )
        try:
            metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
            if not (trust or {"observation_space", "action_space"} <= metadata.keys()):
                raise UsageError(
                    f"{PREFIX}{name} does not store its spaces, so opening it would run the environment that it names. "
                    "If you trust it, add --trust."
                )
            self._data = data = minari.load_dataset(name, download=False)
        except UsageError:
            raise
        except (ValueError, OSError, KeyError, AssertionError) as error:
            raise UsageError(f"Minari cannot open {name} ({type(error).__name__}: {error}).") from error
        self.name, self.notices, self._folder = f"{PREFIX}{name}", [], folder
        if not data.total_steps:
            raise UsageError(f"The data set {self.name} is empty. Record at least one episode.")
        if texts := [path for path, part in spaces_by_path(data.observation_space).items() if isinstance(part, Text)]:
            self.notices.append(f"The observation's {', '.join(texts)} is text, and is left out.")
        self.observation_space, self.action_space = _without_text(data.observation_space), data.action_space
        self.frames, self.is_masked = int(data.total_steps), self._masks(next(self._episodes())) is not None
        self.spec = spec = data._eval_env_spec or data.env_spec  # Minari has no public name for the first
        if spec is not None:
            arguments = {key: each for key, each in spec.kwargs.items() if key != "render_mode"}
            if spec.max_episode_steps is not None:  # some are stored as floats
                arguments["max_episode_steps"] = spec.max_episode_steps = int(spec.max_episode_steps)
            self.env = {
                "id": spec.id,
                "arguments": arguments,
                "wrappers": [each.name for each in spec.additional_wrappers],
                "is_for_evaluation": data._eval_env_spec is not None,
            }

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        """Its metadata has its name, so only the environment is taken from there."""
        digest = hashlib.sha256(repr(self.env).encode())
        for path in sorted(self._folder.rglob("*")):
            if path.is_file() and path.name != "metadata.json" and not path.name.startswith("."):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def earlier_identity(self) -> str:
        size = sum(each.stat().st_size for each in self._folder.glob("main*"))
        return str([self._data.total_episodes, self.frames, size])

    def _episodes(self) -> Iterator[Any]:
        try:
            yield from self._data.iterate_episodes()
        except (ValueError, OSError, KeyError) as error:
            raise UsageError(f"Minari cannot read {self.name} ({type(error).__name__}: {error}).") from error

    def _masks(self, episode: Any) -> np.ndarray | None:
        for holder in (episode.observations, episode.infos):
            if isinstance(holder, dict) and MASK_KEY in holder:
                return np.asarray(holder[MASK_KEY])
        return None

    def read(self, time_limit: int | None = None) -> Iterator[Steps]:
        for episode in self._episodes():
            seen = _leaves(self.observation_space, episode.observations)
            action = _leaves(self.action_space, episode.actions)
            reward, terminated, truncated = map(np.ravel, (episode.rewards, episode.terminations, episode.truncations))
            lengths = {f"observations {key}".strip(): len(leaf) - 1 for key, leaf in seen.items()}
            lengths |= {f"actions {key}".strip(): len(leaf) for key, leaf in action.items()}
            for key, length in (lengths | {"terminations": len(terminated), "truncations": len(truncated)}).items():
                if length != len(reward):
                    raise UsageError(
                        f"In {self.name}, episode {episode.id}, the length of {key} does not fit the {len(reward)} "
                        "rewards. An episode has one more observation than it has of the others."
                    )
            if not len(reward):
                continue
            truncated, masks = truncated.astype(bool), self._masks(episode) if self.is_masked else None
            truncated[-1] = True
            before, after = ({key: leaf[some] for key, leaf in seen.items()} for some in (slice(-1), slice(1, None)))
            flags, number = (terminated != 0, truncated & (terminated == 0)), np.full(len(reward), episode.id)
            both_masks = None if masks is None else Masks(masks[:-1], masks[1:])
            yield Steps(before, action, reward, *flags, after, number, both_masks)


def _leaves(space: gym.Space, values: object) -> Leaves:
    return {".".join(map(str, path)): np.asarray(follow_path(values, path)) for path, _ in walk(space)}


def _without_text(space: gym.Space) -> gym.Space:
    """A Tuple that loses a part becomes a Dict, so that the others keep their numbers."""
    if not isinstance(space, Dict | Tuple) or not any(isinstance(part, Text) for _, part in walk(space)):
        return space
    parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    kept: list[Any] = [(key, _without_text(part)) for key, part in parts if not isinstance(part, Text)]
    return Dict([(key, part) for key, part in kept if any(walk(part))])


def require_unused(name: str) -> None:
    if (folder := _folder_of(name)).exists():
        raise UsageError(f"The Minari data set {name} already exists, in {folder}. Choose another name or version.")
    files.require_writable(folder)


def require_storable(spaces: Spaces) -> None:
    if any(isinstance(part, Sequence | Graph) for _, part in walk(spaces.observation)):
        raise UsageError("Minari cannot store a Sequence or a Graph. Record to an .npz file.")
    for space in (spaces.observation, spaces.action):
        for key in _keys(space):
            if not isinstance(key, str) or "/" in key:
                raise UsageError(f"Minari cannot store the key {key!r}. Record to an .npz file.")


def _keys(space: gym.Space) -> Iterator[object]:
    """Those of every Dict in it."""
    if isinstance(space, Dict):
        yield from space.spaces
    if isinstance(space, Dict | Tuple):
        for part in space.spaces.values() if isinstance(space, Dict) else space.spaces:
            yield from _keys(part)


def write_minari(
    name: str, arrays: Mapping[str, np.ndarray], spaces: Spaces, spec: EnvSpec | None, method: str
) -> Path:
    """Takes what `record_episodes` returns. Pictures are kept as they are, not as JPEG."""
    minari, folder, lengths = _minari(), _folder_of(name), arrays["valid"].sum(1)
    step_bytes = sum(each[0, 0].nbytes for key, each in arrays.items() if not key.startswith(_NOT_STORED))
    require_unused(name)
    with files.new_folder(folder) as draft:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            draft / "data", spaces.observation, spaces.action, spec, jpeg_encoding=False
        )
        storage.update_metadata({"dataset_id": name, "algorithm_name": method, "minari_version": minari.__version__})
        for first in range(0, len(lengths), _EPISODES_AT_ONCE):
            numbers = range(len(lengths))[first : first + _EPISODES_AT_ONCE]
            _require_room(draft, sum(2 * (lengths[each] + 1) * step_bytes + 4096 * len(arrays) for each in numbers))
            storage.update_episodes([_episode(arrays, spaces, each, lengths[each]) for each in numbers])
        namespace = name.rpartition("/")[0]
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
    return folder


def _require_room(folder: Path, byte_count: int) -> None:
    """HDF5 crashes when a write fails, so a plain file first goes as far as its own is about to."""
    with tempfile.TemporaryFile(dir=folder) as trial:
        trial.seek(sum(each.stat().st_size for each in folder.rglob("*.hdf5")))
        for _ in range(byte_count // 2**16 + 1):
            trial.write(bytes(2**16))


def _episode(arrays: Mapping[str, np.ndarray], spaces: Spaces, number: int, length: int) -> object:
    def steps(key: str) -> np.ndarray:
        return arrays[key.rstrip("/")][number, :length]

    def with_last(key: str) -> np.ndarray:
        return np.concatenate([steps(key), steps(f"next_{key}")[-1:]])

    seen = (
        with_last(path if path == MASK_KEY else f"observation/{path}").astype(part.dtype)
        for path, part in spaces_by_path(spaces.observation).items()
    )
    infos = {MASK_KEY: with_last(MASK_KEY)} if spaces.masked and not spaces.mask_in_observation else {}
    for key in (key for key in arrays if key.startswith("info/")):  # Minari's begin with that of the reset
        infos[key.removeprefix("info/")] = np.insert(steps(key), 0, 0, axis=0)
    return _minari().data_collector.EpisodeBuffer(
        id=number,
        observations=nest(spaces.observation, seen),
        actions=nest(spaces.action, (steps(f"action/{path}") for path in spaces_by_path(spaces.action))),
        rewards=steps("reward"),
        terminations=steps("terminated"),
        truncations=steps("truncated"),
        infos=infos,
    )
