"""A FunctionalEnv that is stepped from NumPy: as a batch like any other, or as one Gymnasium environment."""

import copy
import inspect
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightrl.aliases import Info
from lightrl.config import unpickling
from lightrl.envs import functional_rows, snapshots
from lightrl.envs.actions import nest, walk
from lightrl.envs.batched import BatchedEnv
from lightrl.envs.functional_rows import Moved
from lightrl.envs.info import SUCCESS_KEYS, entry, episode_metrics, info_of
from lightrl.envs.spaces import MASK_KEY, Spaces, Tree, follow_path
from lightrl.envs.step import Metrics, Observation, Step, map_tree
from lightrl.errors import UsageError
from lightrl.runtime.devices import CPU

METRIC_KEYS = ("metrics", *SUCCESS_KEYS)


class FunctionalBatch(BatchedEnv):
    """`env` is a copy, whose tensors and modules are on the `device`, so a run's changes reach no other."""

    period: int | None = None  # rows that are this far apart get the same seed

    def __init__(self, env: Any, num_envs: int, device: torch.device | None = None) -> None:
        self.num_envs, self.device = num_envs, device or CPU
        self.env = _moved_to(copy.deepcopy(env), self.device)
        self.spaces = Spaces(env.observation_space, env.action_space, masked=hasattr(env, "action_mask"))
        if self.spaces.observations.padded:
            raise UsageError("A FunctionalEnv's tensors have fixed shapes. Use a Box for a Sequence or a Graph.")

    @torch.no_grad()
    def reset(self, seed: int) -> Observation:
        seeds = seed + torch.arange(self.num_envs, device=self.device) % (self.period or self.num_envs)
        self.rows, first = functional_rows.start(self.env, seeds)
        self.spaces.observations.warn_of_unknown_keys(first.values)
        return self._see(first)

    @torch.no_grad()
    def step(self, actions: np.ndarray) -> Step[np.ndarray]:
        moved = functional_rows.move(self.env, self.rows, _tensors(self.spaces.actions.batched(actions), self.device))
        self.rows, info, final = moved.rows, _arrays(moved.info), self._see(moved.final)
        observation = final if moved.observation is moved.final else self._see(moved.observation)
        reward, terminated, truncated = map(_arrays, (moved.reward, moved.terminated, moved.truncated))
        metrics = {row: metrics_in(info, row) for row in (terminated | truncated).nonzero()[0].tolist()}
        asked: Any = {key: each for key in self.info_keys if (each := entry(info, key)) is not None}
        asked = {key: [each] if isinstance(each, dict) else list(each) for key, each in asked.items()}
        step = Step(observation, final, reward.astype(float), terminated, truncated, info=asked, metrics=metrics)
        return self._through_success(step)

    def _see(self, observation: Observation) -> Observation:
        values, mask = _arrays(observation)
        mask = values[MASK_KEY] if mask is None and self.spaces.masked else mask
        mask = None if mask is None else self.spaces.actions.mask(mask, self.num_envs)
        return Observation(self.spaces.observations.batch(values, self.num_envs), mask)

    def layers(self) -> list[object]:
        return [self.env]

    def snapshot(self) -> bytes | None:
        return snapshots.dumps((_moved_to(copy.deepcopy(self.env), CPU), map_tree(Tensor.cpu, self.rows)._asdict()))

    def restored(self, snapshot: bytes) -> BatchedEnv:
        env, rows = unpickling.loads(snapshot)
        self.env = _moved_to(env, self.device)
        self.rows = map_tree(lambda each: each.to(self.device), functional_rows.Rows(**rows))
        return self

    def close(self) -> None:
        pass


class FunctionalAsGymnasium(gym.Env):
    """Seeded with s + i, it plays the episodes of row i in a batch that is seeded with s. Masks are in `info`."""

    def __init__(self, functional: Any) -> None:
        functional_rows.check_attributes(functional)
        self.functional = copy.copy(functional)  # which a run may change
        self.observation_space = copy.deepcopy(functional.observation_space)
        self.action_space = copy.deepcopy(functional.action_space)
        self._moved: Moved | None = None

    @torch.no_grad()
    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Tree, Info]:
        super().reset(seed=seed)
        moved, self._moved = self._moved, None
        if seed is None and moved is not None and (moved.terminated or moved.truncated):
            return self._shown(moved.observation, {})
        seed = int(self.np_random.integers(2**62)) if seed is None else seed
        self._rows, first = functional_rows.start(self.functional, torch.tensor([seed % 2**63]))
        return self._shown(first, {})

    @torch.no_grad()
    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, Info]:
        if not hasattr(self, "_rows"):
            raise gym.error.ResetNeeded("Call reset before the first step.")
        empty: Any = create_empty_array(self.action_space, 1)
        actions = concatenate(self.action_space, [action], empty)
        self._moved = moved = functional_rows.move(self.functional, self._rows, _tensors(actions, CPU))
        self._rows, (observation, info) = moved.rows, self._shown(moved.final, moved.info)
        return observation, moved.reward.item(), bool(moved.terminated), bool(moved.truncated), info

    def _shown(self, observation: Observation, info: Info) -> tuple[Tree, Info]:
        (values, mask), space = _arrays(observation), self.observation_space
        leaves = (follow_path(values, path)[0].astype(leaf.dtype).reshape(leaf.shape)[()] for path, leaf in walk(space))
        own = map_tree(lambda each: each[0], _arrays(info))
        return nest(space, leaves), own if mask is None else own | {MASK_KEY: mask[0].astype(np.int8)}


def metrics_in(info: Info, row: int) -> Metrics:
    return episode_metrics(info_of(info, row, METRIC_KEYS))


def _converted(kind: type, convert: Any, tree: Tree) -> Tree:
    return convert(tree) if isinstance(tree, kind) else apply_to_collection(tree, kind, convert) if tree else tree


def _tensors(arrays: Tree, device: torch.device) -> Tree:
    return _converted(np.ndarray, partial(torch.tensor, device=device), arrays)


def _arrays(tensors: Tree) -> Tree:
    """Copies, since the environment may go on to write to its state."""
    if isinstance(tensors, Observation):
        return _arrays(tensors.values), None if tensors.mask is None else _arrays(tensors.mask)
    return _converted(Tensor, lambda each: each.numpy(force=True).copy(), tensors)


def _moved_to(env: Any, device: torch.device) -> Any:
    of_class = {name: each for name, each in inspect.getmembers(type(env)) if isinstance(each, Tensor)}
    vars(env).update(apply_to_collection(of_class | vars(env), (Tensor, nn.Module), lambda each: each.to(device)))
    return env
