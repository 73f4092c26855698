"""Minari's data sets, read and written through its own library. Nothing is downloaded."""

import importlib
import shutil
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Graph, Sequence, Text

from lightrl.data.logs import Leaves, Log, Steps, spaces_by_path
from lightrl.envs.actions import nest, walk
from lightrl.envs.spaces import MASK_KEY, Spaces, follow_path
from lightrl.errors import UsageError, suggest

PREFIX = "minari:"


def _minari() -> Any:
    try:
        importlib.import_module("h5py")
        return importlib.import_module("minari")
    except ImportError as error:
        raise UsageError('This needs lightrl\'s minari extra. Install it with: pip install "minari[hdf5]"') from error


def _folder_of(name: str) -> Path:
    minari = _minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(name)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{name!r} is not a Minari id, which looks like me/demo-v0.") from error
    return minari.storage.datasets_root_dir.get_dataset_path(name)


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
        self.name, self.notices = f"{PREFIX}{name}", []
        if not data.total_steps:
            raise UsageError(f"The data set {self.name} is empty. Record at least one episode.")
        space = data.observation_space
        if isinstance(space, Dict) and (texts := [key for key, part in space.spaces.items() if isinstance(part, Text)]):
            space = Dict([(key, part) for key, part in space.spaces.items() if key not in texts])
            self.notices.append(f"The observation's {', '.join(texts)} is text, and is left out.")
        self.observation_space, self.action_space, self.frames = space, data.action_space, int(data.total_steps)
        self.identity = str(
            [data.total_episodes, self.frames, sum(each.stat().st_size for each in folder.glob("main*"))]
        )
        self.is_masked = self._masks(next(self._episodes())) is not None
        if (spec := data.env_spec) is not None:
            arguments = {key: each for key, each in spec.kwargs.items() if key != "render_mode"}
            arguments |= {} if spec.max_episode_steps is None else {"max_episode_steps": spec.max_episode_steps}
            self.env = {
                "id": spec.id,
                "arguments": arguments,
                "wrappers": [each.name for each in spec.additional_wrappers],
            }

    def recover_env(self) -> Any:
        return None if self._data.env_spec is None else partial(gym.make, self._data.env_spec)

    def _episodes(self) -> Iterator[Any]:
        try:
            yield from self._data.iterate_episodes()
        except (ValueError, OSError, KeyError) as error:
            raise UsageError(f"Minari cannot read {self.name} ({type(error).__name__}: {error}).") from error

    def _masks(self, episode: Any) -> Any:
        holders = [
            each for each in (episode.observations, episode.infos) if isinstance(each, dict) and MASK_KEY in each
        ]
        return np.asarray(holders[0][MASK_KEY]) if holders else None

    def read(self) -> Iterator[Steps]:
        for episode in self._episodes():
            seen, action = (
                _leaves(self.observation_space, episode.observations),
                _leaves(self.action_space, episode.actions),
            )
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
            yield Steps(
                before, action, reward, *flags, after, number, None if masks is None else (masks[:-1], masks[1:])
            )


def _leaves(space: gym.Space, values: Any) -> Leaves:
    return {".".join(map(str, path)): np.asarray(follow_path(values, path)) for path, _ in walk(space)}


def require_unused(name: str) -> None:
    if (folder := _folder_of(name)).exists():
        raise UsageError(f"The Minari data set {name} already exists, in {folder}. Choose another name or version.")


def write_minari(
    name: str, arrays: Mapping[str, np.ndarray], spaces: Spaces, spec: EnvSpec | None, method: str
) -> Path:
    """Takes what `record_episodes` returns. Pictures are kept as they are, not as JPEG."""
    minari = _minari()
    if any(isinstance(part, Sequence | Graph) for _, part in walk(spaces.observation)):
        raise UsageError("Minari cannot store a Sequence or a Graph. Record to an .npz file.")

    def episode(number: int, length: int) -> Any:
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
        return minari.data_collector.EpisodeBuffer(
            id=number,
            observations=nest(spaces.observation, seen),
            actions=nest(spaces.action, (steps(f"action/{path}") for path in spaces_by_path(spaces.action))),
            rewards=steps("reward"),
            terminations=steps("terminated"),
            truncations=steps("truncated"),
            infos=infos,
        )

    require_unused(name)
    episodes = [episode(*each) for each in enumerate(arrays["valid"].sum(1))]
    try:
        with warnings.catch_warnings(action="ignore"):  # of an author and a link that are not given
            minari.create_dataset_from_buffers(
                name,
                episodes,
                env=spec,
                algorithm_name=method,
                observation_space=spaces.observation,
                action_space=spaces.action,
                jpeg_encoding=False,
            )
    except BaseException as error:
        if "already exists" not in str(error):  # or it is another process's
            shutil.rmtree(_folder_of(name), ignore_errors=True)
        raise
    return _folder_of(name)
