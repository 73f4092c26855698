"""A policy at work in a batch of environments. Training, evaluation and `Policy.act` all act through this."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from lightrl.envs.batched import Observation, Step
from lightrl.envs.spaces import map_leaves
from lightrl.errors import RunError
from lightrl.exploration.state import ExplorationState
from lightrl.fast.mirror import Mirror
from lightrl.networks.trunk import PolicyInput

if TYPE_CHECKING:
    from lightrl.policies.base import Policy

_NO_STATE = np.empty(0, np.float32)


class Actor:
    """Holds what each environment's agent remembers.

    Attributes:
        inputs: what the policy acts on next, as [N, ...] arrays.
        state: [N, state_size], the recurrent state before that. The core clears it where an episode starts.
    """

    def __init__(self, policy: "Policy", obs: Observation, num_envs: int) -> None:
        self.policy, self.num_envs = policy, num_envs
        self.device = next(policy.parameters()).device
        self.state = torch.zeros(num_envs, policy.state_size, device=self.device)
        self.habits = ExplorationState(np.arange(num_envs), num_envs)
        self._trunk = policy.trunk  # a module's attributes are slow to find
        self._recurrent = policy.trunk.core is not None
        self.begin(obs)

    def begin(self, obs: Observation) -> None:
        """Starts an episode in every environment."""
        feedback = np.zeros((self.num_envs, self._trunk.feedback_size), np.float32) if self._recurrent else None
        observation = self._trunk.history.begin(obs.observation)
        self.inputs = PolicyInput(observation, np.ones(self.num_envs, bool), feedback, obs.mask)

    @torch.inference_mode()
    def act(self, *, greedy: bool) -> tuple[np.ndarray, np.ndarray]:
        """[N, ...] actions in the policy's form, and their [N] log-probabilities. Call it in `policy.acting()`."""
        tensors = self.inputs.map(lambda array: torch.from_numpy(array[:, None]))
        if self.device.type != "cpu":
            tensors = tensors.map(lambda tensor: tensor.to(self.device))
        if not greedy:
            self._action, log_probs, self.state = self.policy.behave(tensors, self.state, self.habits)
            return self._action, log_probs
        action, log_prob, self.state = self.policy(tensors, self.state, greedy=True)
        self._action = action.numpy(force=True)[:, 0]
        return self._action, log_prob.numpy(force=True)[:, 0]

    def replace_actions(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Takes `actions` in place of the last ones where `rows` is true."""
        self._action = np.where(rows.reshape(-1, *[1] * (actions.ndim - 1)), actions, self._action).astype(
            self._action.dtype
        )
        return self._action

    def act_on_arrays(self, mirror: Mirror) -> tuple[np.ndarray, np.ndarray]:
        """An exploring `act` through the policy's mirror."""
        outputs, state = mirror(self.inputs, self.state.numpy() if self._recurrent else _NO_STATE)
        if self._recurrent:
            self.state = torch.from_numpy(state)
        self._action, log_probs = self.policy.choose_from(outputs, self.inputs, self.habits)
        return self._action, log_probs

    def advance(self, obs: Observation, reward: np.ndarray) -> None:
        """Takes in where the last action led, within the same episodes."""
        trunk, feedback = self._trunk, None
        if self._recurrent:
            feedback = np.empty((self.num_envs, trunk.feedback_size), np.float32)
            if "action" in trunk.core_inputs:
                feedback[:, : self.policy.spaces.actions.size] = self.policy.spaces.actions.features(self._action)
            if "reward" in trunk.core_inputs:
                feedback[:, -1] = np.arcsinh(reward)  # near the identity for small rewards, and tames large ones
        observation = trunk.history.advance(self.inputs.observation, obs.observation)
        self.inputs = PolicyInput(observation, np.zeros(self.num_envs, bool), feedback, obs.mask)

    def observe(self, step: Step) -> PolicyInput:
        """Takes in a step of the environments. Returns what the action led to, before any reset."""
        self.advance(step.final_obs, step.reward)
        reached, starts = self.inputs, step.terminated | step.truncated
        if step.idle is not None:
            starts = starts | step.idle
        if np.count_nonzero(starts):
            self.inputs = self._restarted(step.next_obs, starts)
        if step.next_obs.mask is not None:
            # An environment that resets on its next step still shows the last mask, which may well be empty.
            self._check_mask(
                step.next_obs.mask if step.idle is None else step.next_obs.mask[~(step.terminated | step.truncated)]
            )
        return reached

    def _restarted(self, obs: Observation, starts: np.ndarray) -> PolicyInput:
        def choose(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(starts.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        observation = map_leaves(choose, self._trunk.history.begin(obs.observation), self.inputs.observation)
        feedback = np.where(starts[:, None], 0, self.inputs.feedback) if self._recurrent else None
        return PolicyInput(observation, starts, feedback, obs.mask)

    def _check_mask(self, mask: np.ndarray) -> None:
        parts = np.split(mask, np.cumsum(self.policy.spaces.actions.choices)[:-1], axis=1)
        if not all(part.any(1).all() for part in parts):
            raise RunError("action_mask forbids every action in an episode that has not ended. End it, or allow one.")
