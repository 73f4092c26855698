"""The inner loop: it steps arrays, and builds one TensorDict a rollout."""

import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

from lightrl.aliases import StateDict
from lightrl.collect.actor import Actor, Arrays
from lightrl.collect.episodes import Episode, EpisodeCounter
from lightrl.collect.info import InfoColumns
from lightrl.collect.pettingzoo_batch import PettingZooBatch
from lightrl.collect.source import WorkerSpec
from lightrl.config import unpickling
from lightrl.config.fingerprint import fingerprint
from lightrl.envs import snapshots
from lightrl.envs.access import EnvRequest, with_change
from lightrl.envs.batched import BatchedEnv, EnvList
from lightrl.envs.history import library_of
from lightrl.envs.spaces import MASK_KEY, Tree, map_leaves, named_leaves
from lightrl.envs.staggering import LONG_EPISODE, Stagger
from lightrl.envs.step import Step, map_tree
from lightrl.errors import RunError, UsageError
from lightrl.fast.batches import batch_of
from lightrl.fast.classic import fastest_form
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy
from lightrl.policies.rollout import Transitions, build_rollout, find_non_finite, require_same_extras, with_privileged
from lightrl.runtime import notes
from lightrl.storage import migrations

DOES_NOT_LOAD = "their saved state does not load with the packages installed here"
Acting = TypeVar("Acting", bound=torch.nn.Module)
Envs = TypeVar("Envs", bound=BatchedEnv | PettingZooBatch)
_Row = tuple[PolicyInput, np.ndarray, Arrays, Step[np.ndarray], PolicyInput]


@dataclass(frozen=True)
class RolloutPlan:
    """Args:
    steps: for each environment.
    stop_at_episode_end: cut the rollout short when any episode ends.
    needs_log_prob: whether the policy must give `action_log_prob`, which is otherwise 0 where it gives none.
    sequence_length: the steps for which a large state is kept once. It divides `steps`, which is the default.
    info_keys: the entries of `info` that rollouts carry.
    is_for_replay: whether each row is joined to that of the next rollout, so that its last step is no end.
    staggers: whether single environments with long episodes are put out of step, unless their `Env` says otherwise.
    """

    steps: int
    stop_at_episode_end: bool = False
    needs_log_prob: bool = False
    info_keys: Sequence[str] = ()
    sequence_length: int | None = None
    is_for_replay: bool = False
    staggers: bool = False


class Collector(ABC, Generic[Acting, Envs]):
    """Makes [B, T] batches; docs/architecture.md lists their keys.

    Attributes:
        version: the learner's count of updates when the policy's weights were made.
        episodes: those that ended in the latest rollout.
        logged: the sum and the count of each number that a simulator logged in the latest rollout.
    """

    logged: Mapping[str, tuple[float, int]] = {}

    def __init__(self, policy: Acting, plan: RolloutPlan, placement: WorkerSpec) -> None:
        self.policy, self.plan, self.placement, self.version = policy, plan, placement, 0
        self.episodes: list[Episode] = []
        self._unproven = False  # whether its environments came out of a checkpoint, and have not yet been stepped
        self._info = InfoColumns(plan.info_keys)

    def _open(self, made: Envs | None = None) -> None:
        self.envs, self._is_closed, self.steps_taken = self._make(made), False, 0
        try:
            for change in self.placement.changes:
                self.ask(change)
            self._begin(self.placement.env_seed)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _make(self, made: Envs | None) -> Envs: ...

    @abstractmethod
    def _begin(self, seed: int) -> None: ...

    @abstractmethod
    def _rollout(self) -> TensorDict: ...

    @abstractmethod
    def _restore(self, state: StateDict) -> None: ...

    def ask(self, request: EnvRequest) -> list[object]:
        answers = self.envs.ask(request)
        if request.lasts:
            self.placement = replace(self.placement, changes=with_change(self.placement.changes, request))
        return answers

    def rollout(self) -> TensorDict:
        if self._unproven:
            self._unproven = False
            try:
                return self._rollout()
            except Exception as error:  # they may have held on to a process or a port that is gone
                self._start_afresh(f"their saved state failed to go on ({type(error).__name__}: {error})")
        return self._rollout()

    def count_frames(self, batch: TensorDict) -> int:
        return int(np.count_nonzero(batch.get("weight").numpy(force=True)))

    def load_state_dict(self, state: StateDict) -> None:
        """If the saved environments cannot be used, it warns and keeps new ones."""
        if gone := [path for path in state.get("paths", ()) if not os.path.exists(path)]:
            _warn_of_new_episodes(f"{gone[0]}, which they used, is gone")
        else:
            self._restore(state)

    def _start_afresh(self, reason: str) -> None:
        _warn_of_new_episodes(reason)
        with suppress(Exception):
            self.close()
        self._open()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._info.report_unseen(self.steps_taken, has_had_its_chance=True)
            self.envs.close()

    def _batch(self, rollout: dict[str, Tree]) -> TensorDict:
        """Ends a rollout."""
        weight, first = rollout["weight"], self.placement.first_env
        self.steps_taken += weight.shape[1]
        self._info.report_unseen(self.steps_taken, has_had_its_chance=bool(self.episodes))
        library = library_of(weight)
        zeros = library.zeros(weight.shape, dtype=library.int64, device=weight.device)
        rows = library.arange(first, first + len(weight), device=weight.device)
        origin = {"traj_ids": zeros + rows[:, None], "policy_version": zeros + self.version}
        return batch_of(rollout | {"collector": origin}, weight.shape)


class ArrayCollector(Collector[Policy, BatchedEnv]):
    def __init__(
        self, policy: Policy, plan: RolloutPlan, placement: WorkerSpec, made: BatchedEnv | None = None
    ) -> None:
        """`made` is the placement's environments, if they have been made."""
        super().__init__(policy, plan, placement)
        self._bounds = {
            name: space
            for name, space in policy.trunk.history.leaves.items()
            if isinstance(space, Box) and space != _everything(space)
        }
        self._open(made)

    def _make(self, made: BatchedEnv | None) -> BatchedEnv:
        envs = fastest_form(made or self.placement.make(self.policy.spaces), self.placement.env)
        envs.info_keys = self.plan.info_keys
        return envs

    def _begin(self, seed: int) -> None:
        first, self.counter = self.envs.reset(seed), EpisodeCounter(self.envs.num_envs)
        self.actor = Actor(self.policy, first, self.envs.num_envs, self.placement.first_env, self.placement.all_envs)
        self._observation = first.values  # with any privileged keys
        placement, stated = self.placement, self.placement.env.stated.stagger_episodes
        if isinstance(self.envs, EnvList) and (self.plan.staggers if stated is None else stated):
            rows = placement.first_env + np.arange(self.envs.num_envs)
            self.envs.stagger = Stagger(rows / (placement.all_envs or len(rows)), max(self.plan.steps, LONG_EPISODE))

    def ask(self, request: EnvRequest) -> list[object]:
        self.envs = self.envs.plain()
        return super().ask(request)

    def rollout(self) -> TensorDict:
        batch = super().rollout()
        if self.envs.has_unused_mask and self.policy.spaces.actions.choices:
            problem = f"info has an {MASK_KEY} after a step but none after reset, so it cannot be used."
            if not self.version:
                raise UsageError(f"{problem} Give it in both.")
            notes.warn("late mask", f"{problem} Give it in both, and start a new run.")  # this one began without
        return batch

    @property
    def _steps_between_states(self) -> int:
        return (self.plan.sequence_length or self.plan.steps) if self.policy.trunk.has_large_state else 1

    def _rollout(self) -> TensorDict:
        actor, envs, to_env = self.actor, self.envs, self.policy.spaces.actions.to_env
        rows: list[_Row] = []
        self.episodes, every = [], self._steps_between_states
        with actor.exploring():
            states = [actor.core_state]
            for _ in range(self.plan.steps):
                inputs = actor.inputs
                action, extras = actor.act(explore=True)
                step = envs.step(to_env(action))
                rows.append((inputs, action, extras, step, actor.observe(step)))
                if len(rows) % every == 0:
                    states.append(actor.core_state)
                self.episodes.extend(self.counter.count(step).values())
                if self.episodes and self.plan.stop_at_episode_end:
                    break
        rollout = build_rollout(self.policy, self._stacked(rows, states), needs_log_prob=self.plan.needs_log_prob)
        observations = rollout["next"]["observation"], rollout["observation"]
        self._refuse_non_finite(rollout["next"]["reward"], *observations)
        self._warn_outside_bounds(*observations)
        return self._batch(rollout)

    def _stacked(self, rows: list[_Row], states: list[Tree]) -> Transitions:
        each_input, actions, extras, steps, each_next_input = zip(*rows, strict=True)
        require_same_extras(extras)
        inputs, next_inputs = map_tree(_stack, *each_input), map_tree(_stack, *each_next_input)
        if self.policy.spaces.privileged:
            *acted_on, self._observation = self._observation, *(step.observation.values for step in steps)
            finals = [step.final_observation.values for step in steps]
            inputs = with_privileged(self.policy, inputs, map_leaves(_stack, *acted_on))
            next_inputs = with_privileged(self.policy, next_inputs, map_leaves(_stack, *finals))
        state = next_state = None
        if self.policy.state_size:
            stacked = _stack(*states) if isinstance(states[0], np.ndarray) else torch.stack(states, 1).cpu()
            # An episode's end may cut a rollout short of a whole sequence.
            state, next_state = stacked[:, : max(len(states) - 1, 1)], stacked[:, 1:]
        rewards, terminations = zip(*[s.learner_signal or (s.reward, s.terminated) for s in steps], strict=True)
        info = {
            key: self._info.stack(key, [step.info.get(key, ()) for step in steps], self.envs.num_envs)
            for key in self.plan.info_keys
        }
        return Transitions(
            inputs,
            _stack(*actions),
            map_leaves(_stack, *extras),
            next_inputs,
            _stack(*rewards).astype(np.float32),
            _stack(*terminations),
            _stack(*[step.truncated for step in steps]),
            valid=None if steps[0].valid is None else _stack(*[step.valid for step in steps]),
            info=info,
            state=state,
            next_state=next_state,
        )

    def _refuse_non_finite(self, reward: np.ndarray, *observations: Tree) -> None:
        if found := find_non_finite(reward, *observations):
            name, values = found
            step, row = np.argwhere(~np.isfinite(values.swapaxes(0, 1)))[0][:2]
            raise RunError(
                f"{self.placement.env} (environment {self.placement.first_env + row}) gave a NaN or infinite "
                f"{name} at its step {self.steps_taken + step + 1}. Nothing was learned from it. "
                "`lightrl check --env` tests an environment."
            )

    def _warn_outside_bounds(self, *observations: Tree) -> None:
        for tree in observations if self._bounds else ():
            for name, values in named_leaves(tree).items():
                space = self._bounds.get(name)
                if space is not None and (outside := (values < space.low) | (values > space.high)).any():
                    low, high = (np.broadcast_to(bound, values.shape)[outside][0] for bound in (space.low, space.high))
                    what = f"The observation {name}".strip()
                    came = f"expected {low:g} to {high:g}, got {values[outside][0]:g}"
                    notes.warn(f"bounds of {name}", f"{what} is outside its space: {came}. It is used as it is.")
                    del self._bounds[name]

    def state_dict(self) -> StateDict:
        """Empty if the environments cannot be captured. The pickle is a tensor, so only resuming unpickles it."""
        envs = self.envs.snapshot()
        if envs is None:
            return {}
        mid_episode = (envs, self._save_acting(), vars(self.counter), self.steps_taken, self._own_state())
        return {
            "pickle": as_tensor(pickle.dumps(mid_episode)),
            "paths": snapshots.paths_in(envs),
            "recurrent_state": self._core_state().cpu().clone(),
        }

    def _own_state(self) -> dict[str, Any]:
        return {"_observation": self._observation, "_info": self._info}

    def _core_state(self) -> torch.Tensor:
        return self.actor.core_state

    def _save_acting(self) -> tuple[object, ...]:
        return self.actor.save()

    def _load_acting(self, core: torch.Tensor, acting: tuple[Any, ...]) -> None:
        self.actor.load(core, *acting)

    def _restore(self, state: StateDict) -> None:
        saved = unpickling.loads(state["pickle"].numpy(force=True))
        envs, acting, counter, steps_taken, *own = migrations.split_returns(saved)[0]
        # Format 1 kept no digest of the code, so the classes in its pickles are compared with today's.
        code = None if "paths" in state else self._code()
        self.close()  # first, for a simulator that allows one instance
        try:
            self.envs = self.envs.restored(envs)
            self.envs.info_keys = self.plan.info_keys
        except Exception:  # whatever the environment's own classes raise
            return self._start_afresh(DOES_NOT_LOAD)
        self._is_closed = False
        if code is not None and code != self._code():
            return self._start_afresh("their code has changed")
        self.steps_taken, self._unproven = steps_taken, True
        self._load_acting(state["recurrent_state"], acting)
        vars(self).update(*own)
        vars(self.counter).update(counter)

    def _code(self) -> str:
        return fingerprint([type(each) for each in self.envs.layers()])


def _warn_of_new_episodes(reason: str) -> None:
    notes.warn(notes.NEW_EPISODES, f"The environments start new episodes, because {reason}.")


def as_tensor(pickled: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(pickled), dtype=torch.uint8)


def _everything(space: Box) -> Box:
    low, high = (0, 255) if space.dtype == np.uint8 else (-np.inf, np.inf)
    return Box(low, high, space.shape, space.dtype.type)


def _stack(*steps: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))  # several times faster than np.stack
