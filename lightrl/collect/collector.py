"""The inner loop: it steps arrays, and builds one TensorDict a rollout."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.collect.episodes import Episode, EpisodeCounter
from lightrl.collect.source import Placement
from lightrl.envs.spaces import MASK_KEY, named_leaves
from lightrl.errors import RunError
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.actor import Actor, ExplorationState
from lightrl.policies.base import Policy


@dataclass(frozen=True)
class RolloutPlan:
    """Args:
    steps: for each environment.
    return_gamma: if given, rollouts carry the running discounted return by which rewards are scaled.
    stop_at_episode_end: cut the rollout short when any episode ends.
    """

    steps: int
    return_gamma: float | None = None
    stop_at_episode_end: bool = False


class ArrayCollector:
    """Makes [B, T] batches; docs/architecture.md lists their keys."""

    def __init__(self, policy: Policy, plan: RolloutPlan, placement: Placement) -> None:
        self.policy, self.plan, self.placement = policy, plan, placement
        self.version = 0  # the learner's count of updates when these weights were made
        self.episodes: list[Episode] = []  # those that ended in the latest rollout
        self.envs = placement.env.make(placement.num_envs, placement.env_seed)
        count = self.envs.num_envs
        try:
            self.actor = Actor(policy, self.envs.reset(placement.env_seed), count)
        except BaseException:
            self.close()
            raise
        self.actor.habits = ExplorationState(placement.first_env + np.arange(count), placement.all_envs or count)
        self.counter = EpisodeCounter(count)
        self.running_return = np.zeros(count)
        self.steps_taken = 0

    def rollout(self) -> TensorDict:
        actor, envs, to_env = self.actor, self.envs, self.policy.spaces.actions.to_env
        rows, states, habits = [], [actor.state], actor.habits
        self.episodes, mirror = [], self.policy.mirror(envs.num_envs)
        with self.policy.acting():
            for _ in range(self.plan.steps):
                inputs = actor.inputs
                action, log_prob = actor.act(greedy=False) if mirror is None else actor.act_on_arrays(mirror)
                step = envs.step(to_env(action))
                notes = habits.notes if habits.option is None else habits.notes | {"option": habits.option}
                rows.append((inputs, action, log_prob, step, actor.observe(step), notes))
                states.append(actor.state)
                self.episodes.extend(self.counter.count(step).values())
                if self.episodes and self.plan.stop_at_episode_end:
                    break
        return self._assemble(rows, states)

    def _assemble(self, rows: list[tuple[Any, ...]], states: list[torch.Tensor]) -> TensorDict:
        inputs_seen, actions, log_probs, steps, reached, notes = zip(*rows, strict=True)
        lessons = [step.learner_signal or (step.reward, step.terminated) for step in steps]
        reward, terminated = (_stack(*part) for part in zip(*lessons, strict=True))
        done = terminated | _stack(*(s.truncated for s in steps))
        shape = done.shape
        now = _keyed(inputs_seen[0].map(_stack, *inputs_seen[1:]))
        now["action"], now["action_log_prob"] = _stack(*actions), _stack(*log_probs)
        now["weight"] = np.ones(shape, np.float32)
        now |= {name: _stack(*(note[name] for note in notes)) for name in notes[0]}
        after = _keyed(reached[0].map(_stack, *reached[1:]))
        if steps[0].idle is not None:
            # A step spent resetting becomes an episode of its own, which pays nothing and counts for nothing.
            idle = _stack(*(s.idle for s in steps))
            now["weight"][idle], reward[idle], terminated[idle], done[idle] = 0.0, 0.0, True, True
        after.update(reward=reward.astype(np.float32), terminated=terminated, truncated=done & ~terminated, done=done)
        self._refuse_non_finite(now["observation"], after["observation"], after["reward"])
        self.steps_taken += shape[1]
        if self.plan.return_gamma is not None:
            after["running_return"] = self._running_returns(reward, done, self.plan.return_gamma)
        if self.policy.state_size:
            state = torch.stack(states, 1).cpu()
            now["state"], after["state"] = state[:, :-1], state[:, 1:]
        env_ids = np.arange(shape[0])[:, None].repeat(shape[1], 1) + self.placement.first_env
        origin = {"traj_ids": env_ids, "policy_version": np.full(shape, self.version)}
        return TensorDict({**now, "next": after, "collector": origin}, shape)

    def _running_returns(self, reward: np.ndarray, done: np.ndarray, gamma: float) -> np.ndarray:
        returns = np.empty(reward.shape, np.float32)
        for step in range(reward.shape[1]):
            returns[:, step] = self.running_return = reward[:, step] + gamma * self.running_return
            self.running_return[done[:, step]] = 0.0
        return returns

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

    def state_dict(self) -> dict[str, Any]:
        """Empty if the environments cannot be captured. The pickle is a tensor, so only resuming unpickles it."""
        envs = self.envs.snapshot()
        if envs is None:
            return {}
        acting = (self.actor.inputs._asdict(), vars(self.actor.habits))
        mid_episode = (envs, acting, vars(self.counter), self.running_return, self.steps_taken)
        return {
            "pickle": torch.frombuffer(bytearray(pickle.dumps(mid_episode)), dtype=torch.uint8),
            "recurrent_state": self.actor.state.cpu().clone(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        envs, acting, counter, self.running_return, self.steps_taken = pickle.loads(state["pickle"].numpy(force=True))
        self.envs.close()
        self.envs = pickle.loads(envs)
        self.actor.inputs = PolicyInput(**acting[0])
        vars(self.actor.habits).update(acting[1])
        self.actor.state = state["recurrent_state"].to(self.actor.device)
        vars(self.counter).update(counter)

    def close(self) -> None:
        self.envs.close()


def can_restore(state: dict[str, Any]) -> bool:
    """Whether a collector's saved environments still unpickle, which another version of their code can prevent."""
    try:
        pickle.loads(pickle.loads(state["pickle"].numpy(force=True))[0]).close()
    except Exception:  # whatever the environment's own classes raise
        return False
    return True


def count_frames(batch: TensorDict) -> int:
    return int(batch.get("weight").count_nonzero())


def _stack(*steps: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))  # several times faster than np.stack


def _keyed(inputs: PolicyInput) -> dict[str, Any]:
    keyed = zip(("observation", "is_init", "feedback", MASK_KEY), inputs, strict=True)
    return {key: value for key, value in keyed if value is not None}
