"""Environments as the graph of a rollout steps them: inside it, or by a turn of Python's in the middle of each step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightrl.collect.episodes import Episode
from lightrl.envs import functional_rows
from lightrl.envs.functional_batch import METRIC_KEYS, metrics_in
from lightrl.envs.info import entry
from lightrl.envs.spaces import MASK_KEY, Tree, follow_path, named_leaves
from lightrl.envs.step import Observation, Step, map_tree
from lightrl.fast import graphs, switch
from lightrl.fast.reads import Unwatched
from lightrl.networks.arrays import blank


class _Playing(NamedTuple):
    rows: functional_rows.Rows
    total_reward: Tensor  # of each episode so far
    length: Tensor


class EnvsInGraph:
    """Those of a FunctionalEnv. Their state is handed from step to step as tensors."""

    def __init__(self, collector: Any) -> None:
        envs, self._info_keys = collector.envs, collector.plan.info_keys
        self._env, self._spaces = envs.env, envs.spaces
        self._to_env, codec = collector.policy.spaces.actions.on_tensors(envs.device), envs.spaces.observations
        self._dtypes = {name: blank(each, 0).dtype for name, each in codec.leaves.items()}
        self._starts = {name: torch.tensor(each, device=envs.device) for name, each in codec.starts.items()}

    def take_state(self, collector: Any) -> Tree:
        rows, counter, device = collector.envs.rows, collector.counter, collector.envs.device
        total = torch.tensor(counter.total_reward, dtype=torch.float32 if device.type == "mps" else None)
        return _Playing(rows, total.to(device), torch.tensor(counter.length).to(device))

    def give_state(self, collector: Any, state: _Playing) -> None:
        collector.envs.rows, (total, length) = state.rows, map(as_arrays, state[1:])
        collector.counter.total_reward, collector.counter.length = total.astype(float), length

    def step(self, state: _Playing, action: Tensor) -> tuple[_Playing, Step[Tensor], dict[str, Tree]]:
        """Returns the next state, the step, and what `episodes` will need of it."""
        moved = functional_rows.move(self._env, state.rows, self._to_env(action))
        asked: Any = {key: entry(moved.info, key) for key in self._info_keys}
        info = {key: each.float() for key, each in asked.items() if each is not None}
        seen, final = self._see(moved.observation), self._see(moved.final)
        step = Step(seen, final, moved.reward, moved.terminated, moved.truncated, info=info)
        done, total, length = moved.terminated | moved.truncated, state.total_reward + moved.reward, state.length + 1
        metrics = {key: moved.info[key] for key in METRIC_KEYS if key in moved.info}
        ends = {"done": done, "total_reward": total, "length": length, "metrics": metrics}
        return _Playing(moved.rows, total.where(~done, 0), length * ~done), step, ends

    def _see(self, observation: Observation) -> Observation:
        (values, mask), codec, leaves = observation, self._spaces.observations, {}
        for name, path in codec.paths.items():
            leaf = follow_path(values, path)
            leaf = leaf.reshape(len(leaf), *codec.leaves[name].shape).to(self._dtypes[name])
            leaves[name] = leaf - self._starts[name] if name in self._starts else leaf
        mask = values[MASK_KEY] if mask is None and self._spaces.masked else mask
        return Observation(leaves.get("", leaves), None if mask is None else mask.flatten(1).bool())

    def episodes(self, ends: dict[str, Tree]) -> list[Episode]:
        """Those of the latest rollout, in the order in which they ended."""
        ends = as_arrays(ends)
        times, rows = ends["done"].T.nonzero()
        info = map_tree(lambda each: each[rows, times], ends["metrics"])
        pairs = zip(*(ends[name][rows, times].tolist() for name in ("total_reward", "length")), strict=True)
        return [
            Episode(total, length, metrics_in(info, at) if info else {}) for at, (total, length) in enumerate(pairs)
        ]


class EnvsOnHost(Unwatched):
    """Gymnasium's. They keep their own state, and meet the graph in tensors that both sides write to."""

    def __init__(self, collector: Any) -> None:
        self._collector, self._episodes, actor = collector, list[Episode](), collector.actor
        first, flags = Observation(collector._observation, actor.inputs.mask), np.zeros(actor.num_envs, bool)
        self._action, self._to_env = torch.tensor(actor.action), collector.policy.spaces.actions.to_env
        self._step = map_tree(torch.tensor, Step(first, first, flags.astype(np.float32), flags, flags))
        self._chosen, self._places = self._action.numpy(), [each.numpy() for each in _leaves(self._step)]

    def take_state(self, collector: Any) -> Tree:
        return None

    def give_state(self, collector: Any, state: None) -> None:
        pass

    def step(self, state: None, action: Tensor) -> tuple[None, Step[Tensor], dict[str, Tree]]:
        self._action.copy_(action)
        graphs.call_later(self._step_envs, [self._action, *_leaves(self._step)])
        return None, self._step, {}

    def _step_envs(self) -> None:
        collector = self._collector
        step = collector.envs.step(self._to_env(self._chosen))
        switch.break_seal()
        collector.actor.check_mask(step.observation.mask)
        self._episodes += collector.counter.count(step).values()
        for place, values in zip(self._places, _leaves(step), strict=True):
            place[...] = values

    def episodes(self, ends: dict[str, Tree]) -> list[Episode]:
        ended, self._episodes = self._episodes, []
        return ended


def _leaves(step: Step[Any]) -> Sequence[Any]:
    leaves = [step.reward, step.terminated, step.truncated]
    for values, mask in step[:2]:
        leaves += named_leaves(values).values() if mask is None else (*named_leaves(values).values(), mask)
    return leaves


def as_arrays(tensors: Tree) -> Tree:
    return map_tree(lambda each: each.numpy(force=True), tensors)
