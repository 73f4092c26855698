"""Hindsight experience replay with the "future" strategy: Andrychowicz et al. (2017), arxiv.org/abs/1707.01495."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.envs.factory import Env
from lightrl.errors import UsageError
from lightrl.policies.base import Policy
from lightrl.replay.samples import SamplePlan, gather
from lightrl.replay.storage import Storage
from lightrl.runtime import notes
from lightrl.runtime.seeding import borrowed_globals

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
RELABELLED_SHARE = 0.8


class Hindsight(nn.Module):
    """A relabelled sample is one step long, whatever `n_step`: the actions after it were not aimed at its new goal.

    Without `compute_terminated`, a step is a success if it pays what the goal itself would. Success then counts as
    terminal, until an episode has been seen to go on after one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.goes_on_after_success = False

    def connect(self, env: Env, policy: Policy, info_keys: Sequence[str]) -> None:
        """Takes the goal functions of an environment of its own, which is then closed."""
        spaces, history, self._info_keys = policy.spaces, policy.trunk.history, info_keys
        if not {ACHIEVED, DESIRED} <= history.leaves.keys() | policy.perception.privileged.leaves.keys():
            raise UsageError(
                f"hindsight needs a Dict observation whose {ACHIEVED} and {DESIRED} are each one array. {env} has "
                f"{spaces}."
            )
        if DESIRED in history.layouts:
            raise UsageError("hindsight cannot relabel goals that are read as pictures. Set image_layout='flat'.")
        self._space, self._depths = spaces.observation[DESIRED], history.depths  # type: ignore[index]
        with borrowed_globals(0), closing(env.probe(spaces)) as envs:
            envs.reset(0)
            found = {
                name: next((getattr(layer, name) for layer in envs.layers() if hasattr(layer, name)), None)
                for name in ("compute_reward", "compute_terminated")
            }
        if found["compute_reward"] is None:
            raise UsageError(f"hindsight needs {env} to have a method compute_reward({ACHIEVED}, {DESIRED}, info).")
        self._reward, self._terminated = _OnRows(found["compute_reward"]), found["compute_terminated"]
        self._terminated = self._terminated and _OnRows(self._terminated)

    def study(self, rollout: TensorDict) -> None:
        """Holds `compute_reward` against a rollout's real rewards, and sees whether success ends an episode."""
        counted = (rollout["weight"] > 0).numpy(force=True).ravel()
        achieved, desired, infos = self._arguments(rollout)
        real, ended = (rollout["next", key].numpy(force=True).ravel() for key in ("reward", "terminated"))
        reward = self._reward(achieved, desired, infos)
        if (wrong := counted & ~np.isclose(reward, real, 1e-3, 1e-3)).any():
            notes.warn(
                "hindsight",
                f"compute_reward gives {reward[wrong][0]:g} for a step that paid {real[wrong][0]:g}, so hindsight "
                "learns from other rewards than the task's. Is there a wrapper that changes them?",
            )
        if self._terminated is None and not self.goes_on_after_success:
            self.goes_on_after_success = bool((counted & ~ended & self._ends(achieved, desired, infos)).any())

    def with_goals_swapped(self, rollout: TensorDict) -> TensorDict:
        seen = rollout["observation"]
        swapped = {ACHIEVED: self._stacked(self._latest(seen, DESIRED), ACHIEVED, seen[ACHIEVED])}
        swapped[DESIRED] = self._stacked(self._latest(seen, ACHIEVED), DESIRED, seen[DESIRED])
        return rollout.select("weight").set("observation", seen.copy().update(swapped))

    def relabel(self, batch: TensorDict, storage: Storage, plan: SamplePlan, rng: np.random.Generator) -> TensorDict:
        slots = batch["slot"].numpy()
        is_chosen = rng.random(len(slots)) < RELABELLED_SHARE
        later = storage.later(slots, rng.integers(storage.episode_span(slots)[1] + 1))
        reached = torch.from_numpy(storage.read(("next", "observation", ACHIEVED), later[:, None]))
        goal = self._latest({ACHIEVED: reached}, ACHIEVED)
        step = batch if plan.n_step == 1 else gather(storage, replace(plan, n_step=1), slots, None)

        achieved, real_goal, infos = self._arguments(step)
        new_goal, after = self._as_given(goal), step["next"].copy()
        failed = after["terminated"].numpy().ravel() & ~self._ends(achieved, real_goal, infos)
        terminated = torch.from_numpy(failed | self._ends(achieved, new_goal, infos))[:, None]
        reward = torch.from_numpy(self._reward(achieved, new_goal, infos)).float()[:, None]
        after.update({"reward": reward, "terminated": terminated, "discount": plan.gamma * ~terminated})
        after["done"] = terminated | after["truncated"]
        after["observation", DESIRED] = shown = self._stacked(goal, DESIRED, batch["observation", DESIRED])

        def where_chosen(new: Tensor, old: Tensor) -> Tensor:
            return new.where(torch.from_numpy(is_chosen).to(new.device).view(-1, *[1] * (new.ndim - 1)), old)

        batch["observation", DESIRED] = where_chosen(shown, batch["observation", DESIRED])
        return batch.set("next", after.apply(where_chosen, batch["next"]))

    def _ends(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        if self._terminated is not None:
            return self._terminated(achieved, desired, infos) > 0
        if self.goes_on_after_success:
            return np.zeros(len(achieved), bool)
        return self._reward(achieved, desired, infos) == self._reward(desired, desired, infos)

    def _arguments(self, steps: TensorDict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of `compute_reward`, with a row for each step."""
        achieved = self._as_given(self._latest(steps["next", "observation"], ACHIEVED))
        columns = {key: steps["next", "info", key].flatten(0, 1).numpy(force=True) for key in self._info_keys}
        infos = np.array([{key: each[row] for key, each in columns.items()} for row in range(len(achieved))])
        return achieved, self._as_given(self._latest(steps["observation"], DESIRED)), infos

    def _latest(self, observation: Any, key: str) -> Tensor:
        return observation[key][:, :, -1] if self._depths.get(key, 1) > 1 else observation[key]

    def _stacked(self, goal: Tensor, key: str, like: Tensor) -> Tensor:
        return (goal.unsqueeze(2) if self._depths.get(key, 1) > 1 else goal).to(like).expand_as(like)

    def _as_given(self, goal: Tensor) -> np.ndarray:
        return (goal.flatten(0, 1).numpy(force=True) + getattr(self._space, "start", 0)).astype(self._space.dtype)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.goes_on_after_success)

    def set_extra_state(self, state: Tensor) -> None:
        self.goes_on_after_success = bool(state)


class _OnRows:
    """Calls a goal function on a whole batch once that has been seen to give what single calls do."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.takes_batches: bool | None = None

    def __call__(self, *columns: np.ndarray) -> np.ndarray:
        if self.takes_batches:
            return np.asarray(self.function(*columns), float).ravel()
        try:
            values = np.array([self.function(*row) for row in zip(*columns, strict=True)], float).ravel()
        except KeyError as error:
            raise UsageError(f"{self.function.__name__} reads {error} from info. Name it in info_keys.") from error
        if self.takes_batches is None and np.ptp(values):
            try:
                self.takes_batches = np.array_equal(np.asarray(self.function(*columns), float).ravel(), values)
            except Exception:  # code for one row fails on many in any number of ways
                self.takes_batches = False
        return values
