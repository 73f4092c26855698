"""The inner loop: it steps arrays, and builds one TensorDict a rollout."""

import os
import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

from lightrl.collect.actor import Actor
from lightrl.collect.episodes import Episode, EpisodeCounter
from lightrl.collect.info import InfoColumns
from lightrl.collect.source import WorkerSpec
from lightrl.config import unpickling
from lightrl.config.fingerprint import fingerprint
from lightrl.envs import snapshots
from lightrl.envs.access import EnvRequest, with_change
from lightrl.envs.spaces import MASK_KEY, map_leaves, named_leaves
from lightrl.errors import RunError, UsageError
from lightrl.fast.batches import batch_of
from lightrl.fast.classic import fastest_form
from lightrl.functional.sequences import STATE_PIECES, spread_states
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import LOG_PROB, Policy
from lightrl.runtime import notes
from lightrl.storage import migrations

_OWN_KEYS = {
    "observation",
    "is_init",
    "feedback",
    MASK_KEY,
    "action",
    "weight",
    "state",
    STATE_PIECES,
    "next",
    "collector",
}
DOES_NOT_LOAD = "their saved state does not load with the packages installed here"


@dataclass(frozen=True)
class RolloutPlan:
    """Args:
    steps: for each environment.
    stop_at_episode_end: cut the rollout short when any episode ends.
    needs_log_prob: whether the policy must give `action_log_prob`, which is otherwise 0 where it gives none.
    sequence_length: the steps for which a large state is kept once. It divides `steps`, which is the default.
    info_keys: the entries of `info` that rollouts carry.
    is_for_replay: whether each row is joined to that of the next rollout, so that its last step is no end.
    """

    steps: int
    stop_at_episode_end: bool = False
    needs_log_prob: bool = False
    info_keys: tuple[str, ...] = ()
    sequence_length: int | None = None
    is_for_replay: bool = False


class ArrayCollector:
    """Makes [B, T] batches; docs/architecture.md lists their keys."""

    logged: Mapping[str, tuple[float, int]] = {}  # only a simulator logs numbers of its own

    def __init__(self, policy: Policy, plan: RolloutPlan, placement: WorkerSpec, made: Any = None) -> None:
        """`made` is the placement's environments, if they have been made."""
        self.policy, self.plan, self.placement = policy, plan, placement
        self.version = 0  # the learner's count of updates when these weights were made
        self.episodes: list[Episode] = []  # those that ended in the latest rollout
        self._unproven = False  # whether its environments came out of a checkpoint, and have not yet been stepped
        self._bounds = {
            name: space
            for name, space in policy.trunk.history.leaves.items()
            if isinstance(space, Box) and space != _everything(space)
        }
        self._info = InfoColumns(plan.info_keys)
        self._open(made)

    def _open(self, made: Any = None) -> None:
        placement = self.placement
        self.envs = fastest_form(made or placement.make(self.policy.spaces), placement.env)
        count, self._is_closed, self.steps_taken = self.envs.num_envs, False, 0
        try:
            self.envs.info_keys = self.plan.info_keys
            for change in placement.changes:
                self.ask(change)
            self._begin(placement.env_seed)
        except BaseException:
            self.close()
            raise
        self.counter = EpisodeCounter(count)

    def _begin(self, seed: int) -> None:
        first = self.envs.reset(seed)
        self.actor = Actor(self.policy, first, self.envs.num_envs, self.placement.first_env, self.placement.all_envs)
        self._observation: Any = first.observation  # with any privileged keys

    def ask(self, request: EnvRequest) -> list[Any]:
        self.envs = self.envs.plain()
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
                self._start_afresh(failed_to_go_on(error))
        batch = self._rollout()
        if self.envs.has_unused_mask and self.policy.spaces.actions.choices:
            problem = f"info has an {MASK_KEY} after a step but none after reset, so it cannot be used."
            if not self.version:
                raise UsageError(f"{problem} Give it in both.")
            notes.warn("late mask", f"{problem} Give it in both, and start a new run.")  # this one began without
        return batch

    def _start_afresh(self, reason: str) -> None:
        warn_of_new_episodes(reason)
        with suppress(Exception):
            self.close()
        self._open()

    def _rollout(self) -> TensorDict:
        actor, envs, to_env = self.actor, self.envs, self.policy.spaces.actions.to_env
        rows: list[tuple[Any, ...]] = []
        self.episodes, every = [], self._steps_between_states
        with actor.exploring():
            states = [actor.core_state]
            for _ in range(self.plan.steps):
                inputs = actor.inputs
                action, extras = actor.act(explore=True)
                step = envs.step(to_env(action))
                rows.append((inputs, action, step, actor.observe(step), extras))
                states += [actor.core_state] if len(rows) % every == 0 else []
                self.episodes.extend(self.counter.count(step).values())
                if self.episodes and self.plan.stop_at_episode_end:
                    break
        return self._assemble(rows, states)

    @property
    def _steps_between_states(self) -> int:
        return (self.plan.sequence_length or self.plan.steps) if self.policy.trunk.has_large_state else 1

    def _assemble(self, rows: list[tuple[Any, ...]], states: list[Any]) -> TensorDict:
        inputs_seen, actions, steps, reached, extras = zip(*rows, strict=True)
        signals = [step.learner_signal or (step.reward, step.terminated) for step in steps]
        reward, terminated = (_stack(*part) for part in zip(*signals, strict=True))
        done = terminated | _stack(*(s.truncated for s in steps))
        shape = done.shape
        now = _stack_inputs(inputs_seen)
        now["action"], now[LOG_PROB] = _stack(*actions), np.zeros(shape, np.float32)
        now["weight"] = np.ones(shape, np.float32)
        now |= _stack_extras(extras)
        if self.plan.needs_log_prob and LOG_PROB not in extras[0]:
            raise UsageError(f"An on-policy method needs the extra {LOG_PROB!r}. Have the policy's `choose` return it.")
        after = _stack_inputs(reached)
        if self.policy.spaces.privileged:
            *acted_on, self._observation = self._observation, *(step.next_obs.observation for step in steps)
            for keys, seen in ((now, acted_on), (after, [step.final_obs.observation for step in steps])):
                keys["observation"] |= map_leaves(_stack, *map(self.policy.preprocessor.for_critics, seen))
        if self.plan.info_keys:
            after["info"] = {
                key: self._info.stack(key, [step.info[key] if step.info else () for step in steps], shape[0])
                for key in self.plan.info_keys
            }
        if steps[0].idle is not None:
            # A step spent resetting becomes an episode of its own, which pays nothing and counts for nothing.
            idle = _stack(*(s.idle for s in steps))
            now["weight"][idle], reward[idle], terminated[idle], done[idle] = 0.0, 0.0, True, True
        after.update(reward=reward.astype(np.float32), terminated=terminated, truncated=done & ~terminated, done=done)
        self._refuse_non_finite(now["observation"], after["observation"], after["reward"])
        self._warn_outside_bounds(now["observation"], after["observation"])
        self.steps_taken += shape[1]
        self._info.report_unseen(self.steps_taken, has_had_its_chance=bool(self.episodes))
        if self.policy.state_size:
            on_arrays = isinstance(states[0], np.ndarray)
            state = torch.from_numpy(_stack(*states)) if on_arrays else torch.stack(states, 1).cpu()
            if self.policy.trunk.has_large_state:
                length = min(self._steps_between_states, shape[1])  # a rollout may end with an episode
                now[STATE_PIECES] = spread_states(state[:, : shape[1] // length], length)
            else:
                now["state"], after["state"] = state[:, :-1], state[:, 1:]
        env_ids = np.arange(shape[0])[:, None].repeat(shape[1], 1) + self.placement.first_env
        origin = {"traj_ids": env_ids, "policy_version": np.full(shape, self.version)}
        return batch_of({**now, "next": after, "collector": origin}, shape)

    def _refuse_non_finite(self, observation: Any, next_observation: Any, reward: np.ndarray) -> None:
        checked = [
            (f"observation {name}".strip(), leaf)
            for tree in (next_observation, observation)
            for name, leaf in named_leaves(tree).items()
        ]
        for name, values in (*checked, ("reward", reward)):
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                step, row = np.argwhere(~np.isfinite(values.swapaxes(0, 1)))[0][:2]
                raise RunError(
                    f"{self.placement.env} (environment {self.placement.first_env + row}) gave a NaN or infinite "
                    f"{name} at its step {self.steps_taken + step + 1}. Nothing was learned from it. "
                    "`lightrl check --env` tests an environment."
                )

    def _warn_outside_bounds(self, observation: Any, next_observation: Any) -> None:
        for tree in (next_observation, observation) if self._bounds else ():
            for name, values in named_leaves(tree).items():
                space = self._bounds.get(name)
                if space is not None and (outside := (values < space.low) | (values > space.high)).any():
                    low, high = (np.broadcast_to(bound, values.shape)[outside][0] for bound in (space.low, space.high))
                    what, came = (
                        f"The observation {name}".strip(),
                        f"expected {low:g} to {high:g}, got {values[outside][0]:g}",
                    )
                    notes.warn(f"bounds of {name}", f"{what} is outside its space: {came}. It is used as it is.")
                    del self._bounds[name]

    def state_dict(self) -> dict[str, Any]:
        """Empty if the environments cannot be captured. The pickle is a tensor, so only resuming unpickles it."""
        envs = self.envs.snapshot()
        if envs is None:
            return {}
        acting, own = self._save_acting(), {"_observation": self._observation, "_info": self._info}
        mid_episode = (envs, acting, vars(self.counter), self.steps_taken, own)
        return {
            "pickle": torch.frombuffer(bytearray(pickle.dumps(mid_episode)), dtype=torch.uint8),
            "paths": snapshots.paths_in(envs),
            "recurrent_state": self._core_state().cpu().clone(),
        }

    def _core_state(self) -> torch.Tensor:
        return self.actor.core_state

    def _save_acting(self) -> Any:
        return self.actor.save()

    def _load_acting(self, core: torch.Tensor, acting: Any) -> None:
        self.actor.load(core, *acting)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the saved environments cannot be used, it warns and keeps new ones."""
        if reason := lost_path(state):
            return warn_of_new_episodes(reason)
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

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._info.report_unseen(self.steps_taken, has_had_its_chance=True)
            self.envs.close()


def warn_of_new_episodes(reason: str) -> None:
    notes.warn(notes.NEW_EPISODES, f"The environments start new episodes, because {reason}.")


def failed_to_go_on(error: Exception) -> str:
    return f"their saved state failed to go on ({type(error).__name__}: {error})"


def lost_path(state: Mapping[str, Any]) -> str | None:
    """Why saved environments cannot go on, if a file or a folder of theirs is gone."""
    gone = [path for path in state.get("paths", ()) if not os.path.exists(path)]
    return f"{gone[0]}, which they used, is gone" if gone else None


def _everything(space: Box) -> Box:
    low, high = (0, 255) if space.dtype == np.uint8 else (-np.inf, np.inf)
    return Box(low, high, space.shape, space.dtype.type)


def count_frames(batch: TensorDict) -> int:
    return int(np.count_nonzero(batch.get("weight").numpy(force=True)))


def _stack(*steps: np.ndarray) -> np.ndarray:
    return np.array(steps).swapaxes(0, 1).copy()  # several times faster than np.stack


def refuse_own_keys(extras: Iterable[str]) -> None:
    if taken := _OWN_KEYS.intersection(extras):
        raise UsageError(f"The policy's extra {min(taken)!r} is already a key of rollouts. Give it another name.")


def _stack_extras(extras: tuple[dict[str, np.ndarray], ...]) -> dict[str, np.ndarray]:
    refuse_own_keys(extras[0])
    if changing := {
        name for each in extras if each.keys() != extras[0].keys() for name in each.keys() ^ extras[0].keys()
    }:
        raise UsageError(f"The policy gave the extra {min(changing)!r} at only some steps. Give it at every step.")
    return {name: _stack(*(each[name] for each in extras)) for name in extras[0]}


def _stack_inputs(steps: tuple[PolicyInput, ...]) -> dict[str, Any]:
    keyed = zip(("observation", "is_init", "feedback", MASK_KEY), zip(*steps, strict=True), strict=True)
    return {key: map_leaves(_stack, *values) for key, values in keyed if values[0] is not None}
