"""Hindsight experience replay with the "future" strategy: Andrychowicz et al. (2017), arxiv.org/abs/1707.01495."""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.envs.access import EnvRequest
from lightrl.envs.factory import Env
from lightrl.errors import UsageError
from lightrl.policies.base import Policy
from lightrl.replay.goal_functions import GoalFunction, Goals
from lightrl.replay.samples import SamplePlan, gather
from lightrl.replay.storage import Storage
from lightrl.runtime import notes
from lightrl.runtime.seeding import fork_rng

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
RELABELLED_SHARE = 0.8


class Hindsight(nn.Module):
    """A relabelled sample is one step long, whatever `n_step`: the actions after it were not aimed at its new goal.

    The goal functions are those of the first environment of training. Where workers hold them all, they are those of
    a spare one here, which gets the same lasting changes.

    Without `compute_terminated`, a step is a success if it pays what the goal itself would. Success then counts as
    terminal, until an episode has been seen to go on after one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.goes_on_after_success = False

    def connect(
        self, env: Env, policy: Policy, info_keys: Sequence[str], changes: Sequence[EnvRequest], rollouts_ahead: int
    ) -> None:
        """Refuses an environment that has no goals.

        Args:
            changes: the run's own list of those that it has made to its environments.
            rollouts_ahead: how many more may have been collected by the time that one is studied.
        """
        spaces, history = policy.spaces, policy.trunk.history
        if not {ACHIEVED, DESIRED} <= history.leaves.keys() | policy.preprocessor.privileged.leaves.keys():
            raise UsageError(
                f"hindsight needs a Dict observation whose {ACHIEVED} and {DESIRED} are each one array. {env} "
                f"has {spaces}."
            )
        if DESIRED in history.layouts:
            raise UsageError("hindsight cannot relabel goals that are read as pictures. Set image_layout='flat'.")
        self._space, self._depths = spaces.observation[DESIRED], history.depths  # type: ignore[index]
        self._env, self._spaces, self._info_keys = env, spaces, info_keys
        self._changes, self._followed = changes, list(changes)
        self._functions: dict[str, GoalFunction] = {}
        self._disagreements, self._patience = 0, 1 + rollouts_ahead
        self._make_spare()
        if "compute_reward" not in self._functions:
            raise UsageError(f"hindsight needs {env} to have a method compute_reward({ACHIEVED}, {DESIRED}, info).")

    def _make_spare(self) -> None:
        with fork_rng(0), closing(self._env.probe(self._spaces)) as envs:
            for change in self._changes:
                envs.ask(change)
            envs.reset(0)
            self._take(envs.layers())

    def _take(self, layers: Sequence[object]) -> None:
        self._layers = layers
        self._reward_wrappers: list[Callable[[float], object]] = []
        for name in ("compute_reward", "compute_terminated"):
            if any(hasattr(layer, name) for layer in layers):
                owner = EnvRequest.of("get", name).owner(layers)
                function = getattr(owner, name)
                self._functions.setdefault(name, GoalFunction(function)).function = function
                if name == "compute_reward":  # copies of the wrappers around it, since one may keep count
                    around = [each for each in layers[: layers.index(owner)] if isinstance(each, gym.RewardWrapper)]
                    self._reward_wrappers = [copy.copy(each).reward for each in reversed(around)]

    def _follow_changes(self, layers: Sequence[object]) -> None:
        news = [each for each in self._changes if each not in self._followed]
        self._followed = list(self._changes)
        if news:
            self._disagreements = 0
        if layers:
            self._take(layers)
        elif any(each.kind == "call" for each in news):  # which may need it open
            self._make_spare()
        elif news:
            for each in news:
                each.apply([self._layers])
            self._take(self._layers)

    def study(self, rollout: TensorDict, layers: Sequence[object]) -> None:
        """Holds `compute_reward` against a rollout's real rewards, and sees whether success ends an episode.

        Args:
            layers: those of the first environment of training, if it is in this process.
        """
        self._follow_changes(layers)
        counted, goals = (rollout["weight"] > 0).numpy(force=True).ravel(), self._goals(rollout)
        real, ended = (rollout["next", key].numpy(force=True).ravel() for key in ("reward", "terminated"))
        reward = self._reward(goals)
        wrong = counted & ~np.isclose(reward, real, 1e-3, 1e-3 * np.abs(real).max())
        self._disagreements += int(wrong.any())
        if self._disagreements <= self._patience:  # those steps may have been paid before a change to the task
            counted &= ~wrong
        elif wrong.any():
            notes.warn(
                "hindsight",
                f"compute_reward gives {reward[wrong][0]:g} for a step that paid {real[wrong][0]:g}, so hindsight "
                "learns from other rewards than the task's. Make it give all that step() pays.",
            )
        if "compute_terminated" not in self._functions and not self.goes_on_after_success:
            self.goes_on_after_success = bool((counted & ~ended & self._ends(goals)).any())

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

        real, after = self._goals(step, like=batch), batch["next"].copy().update(step["next"].copy())
        wanted = real._replace(desired=self._as_given(goal))
        failed = after["terminated"].numpy(force=True).ravel() & ~self._ends(real)
        terminated = torch.from_numpy(failed | self._ends(wanted))[:, None]
        reward = torch.from_numpy(self._reward(wanted)).float()[:, None]
        after.update({"reward": reward, "terminated": terminated, "discount": plan.gamma * ~terminated})
        after["done"] = terminated | after["truncated"]
        after["observation", DESIRED] = shown = self._stacked(goal, DESIRED, batch["observation", DESIRED])

        def where_chosen(new: Tensor, old: Tensor) -> Tensor:
            return new.where(torch.from_numpy(is_chosen).to(new.device).view(-1, *[1] * (new.ndim - 1)), old)

        batch["observation", DESIRED] = where_chosen(shown, batch["observation", DESIRED])
        return batch.set("next", after.apply(where_chosen, batch["next"]))

    def _reward(self, goals: Goals) -> np.ndarray:
        reward = self._functions["compute_reward"](goals)
        for transform in self._reward_wrappers:
            values, places = np.unique(reward, return_inverse=True)
            reward = np.array([transform(each) for each in values], float)[places]
        return reward

    def _ends(self, goals: Goals) -> np.ndarray:
        if "compute_terminated" in self._functions:
            return self._functions["compute_terminated"](goals) > 0
        if self.goes_on_after_success:
            return np.zeros(len(goals.achieved), bool)
        return self._reward(goals) == self._reward(goals._replace(achieved=goals.desired))

    def _goals(self, steps: TensorDict, like: TensorDict | None = None) -> Goals:
        """`like` has the zeros that stand for the `info` of demonstrations."""
        has_info = steps if like is None or "info" in steps["next"] else like
        return Goals(
            self._as_given(self._latest(steps["next", "observation"], ACHIEVED)),
            self._as_given(self._latest(steps["observation"], DESIRED)),
            {key: has_info["next", "info", key].flatten(0, 1).numpy(force=True) for key in self._info_keys},
        )

    def _latest(self, observation: TensorDict, key: str) -> Tensor:
        return observation[key][:, :, -1] if self._depths.get(key, 1) > 1 else observation[key]

    def _stacked(self, goal: Tensor, key: str, like: Tensor) -> Tensor:
        return (goal.unsqueeze(2) if self._depths.get(key, 1) > 1 else goal).to(like).expand_as(like)

    def _as_given(self, goal: Tensor) -> np.ndarray:
        return (goal.flatten(0, 1).numpy(force=True) + getattr(self._space, "start", 0)).astype(self._space.dtype)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.goes_on_after_success)

    def set_extra_state(self, state: Tensor) -> None:
        self.goes_on_after_success = bool(state)
