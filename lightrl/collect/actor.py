"""A policy at work in a batch of environments that give arrays, for training and for evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightrl.envs.batched import Observation, Step
from lightrl.errors import RunError
from lightrl.fast import switch
from lightrl.fast.numpy_policy import NumpyPolicy, numpy_policy_of
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy, on_device, step_input


class Actor:
    """Calls `Policy.step`. A rollout needs what the policy perceived, so the actor works that out too, on arrays.

    With fast paths on, the policy is then spared doing it again, and only its `forward` is called.

    Args:
        first: the number of its first environment, among the `total` of the whole run.

    Attributes:
        inputs: what the policy's networks read next, as [N, ...] arrays.
        state: the policy's state before that, but for what `inputs` already holds.
    """

    def __init__(
        self, policy: Policy, obs: Observation, num_envs: int, first: int = 0, total: int | None = None
    ) -> None:
        self.policy, self.num_envs, self.device = policy, num_envs, policy.device
        self._preprocessor = preprocessor = policy.preprocessor
        self.state = _without_memory(policy.initial_state(num_envs))
        if "exploration" in self.state:
            self.state["exploration"] |= {"rank": first + torch.arange(num_envs), "total": total or num_envs}
        self._calls_step = not switch.is_on() or getattr(policy.step, "__func__", None) is not Policy.step
        self._numpy_policy: NumpyPolicy | None = None
        observation = preprocessor.own(obs.observation)
        self.inputs = preprocessor.begin(observation, obs.mask, np.ones(num_envs, bool))
        no_action = np.zeros((num_envs, policy.spaces.actions.size), np.float32)
        # What `inputs` were made from: the observation, the reward, and the previous view and action.
        self._sources: tuple[Any, ...] | None = observation, np.zeros(num_envs), self.inputs.observation, no_action

    @property
    def core_state(self) -> Any:
        """[N, state_size], as an array or a tensor."""
        return self.state["core"] if self._numpy_policy is None else self._numpy_policy.core

    @contextmanager
    def exploring(self) -> Iterator[None]:
        """For steps of training between which the weights do not change."""
        self._numpy_policy = numpy_policy_of(self.policy, self.state)
        try:
            with self.policy.acting():
                yield
        finally:
            if self._numpy_policy is not None:
                self.state, self._numpy_policy = self._numpy_policy.state(), None

    def act(self, *, explore: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """[N, ...] actions in the policy's form, and its extras. Call it in `exploring` or `policy.acting`."""
        if self._numpy_policy is None:
            self._action, extras = self._act(explore)
        else:
            self._action, extras = self._numpy_policy.explore(self.inputs)
        return self._action, extras

    @torch.inference_mode()
    def _act(self, explore: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if self._calls_step and self._sources is not None:
            observation, reward, *previous = self._sources
            memory = {key: on_device(each, self.device) for key, each in self._preprocessor.memory(*previous).items()}
            inputs = step_input(observation, self.inputs.is_init, reward, self.inputs.mask, self.device)
            action, extras, state = self.policy.step(inputs, self.state | memory, explore)
            self.state = _without_memory(state)
        else:
            tensors = self.inputs.map(lambda array: torch.from_numpy(array[:, None]))
            if self.device.type != "cpu":
                tensors = tensors.map(lambda tensor: tensor.to(self.device))
            action, extras, self.state = self.policy(tensors, self.state, explore)
            action, extras = self.policy.without_time(action, extras, self.num_envs)
        # An extra may be a view of a state that the policy goes on to change.
        return action.numpy(force=True), {name: values.numpy(force=True).copy() for name, values in extras.items()}

    def replace_actions(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Takes `actions` in place of the last ones where `rows` is true."""
        chosen = np.where(rows.reshape(-1, *[1] * (actions.ndim - 1)), actions, self._action)
        self._action = chosen.astype(self._action.dtype)
        return self._action

    def observe(self, step: Step) -> PolicyInput:
        """Takes in a step of the environments. Returns what the action led to, before any reset."""
        preprocessor, final, following = self._preprocessor, step.final_obs, step.next_obs
        view, action = self.inputs.observation, preprocessor.encode(self._action) if preprocessor.is_recurrent else None
        led_to, first = preprocessor.own(final.observation), preprocessor.own(following.observation)
        self._sources = first, step.reward, view, action
        nowhere, ended = np.zeros(self.num_envs, bool), step.terminated | step.truncated
        self.inputs = reached = preprocessor.advance(led_to, final.mask, nowhere, view, action, step.reward)
        if np.count_nonzero(starts := ended if step.idle is None else ended | step.idle):
            self.inputs = preprocessor.restart(preprocessor.begin(first, following.mask, starts), reached)
        if following.mask is not None:
            # An environment that resets on its next step still shows the last mask, which may well be empty.
            self._check_mask(following.mask if step.idle is None else following.mask[~ended])
        return reached

    def _check_mask(self, mask: np.ndarray) -> None:
        parts = np.split(mask, np.cumsum(self.policy.spaces.actions.choices)[:-1], axis=1)
        if not all(part.any(1).all() for part in parts):
            raise RunError("action_mask forbids every action in an episode that has not ended. End it, or allow one.")

    def save(self) -> tuple[Any, ...]:
        """All but the core's state, to be pickled."""
        own = {key: each for key, each in self.state.items() if key not in ("core", "exploration")}
        return self.inputs._asdict(), self.state.get("exploration", {}), _moved(own, "cpu"), self._sources

    def load(self, core: torch.Tensor, inputs: Any, exploration: Any, own: Any = None, sources: Any = None) -> None:
        """Format 1 had the first three alone."""
        self.inputs, self._sources = PolicyInput(**inputs), sources
        self.state |= _moved({"core": core, **(own or {})}, self.device)
        if "exploration" in self.state:
            self.state["exploration"] |= {
                name: torch.from_numpy(each) if isinstance(each, np.ndarray) else each
                for name, each in exploration.items()
            }


def _without_memory(state: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in state.items() if key not in ("frames", "action")}


def _moved(tree: Any, device: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _moved(each, device) for key, each in tree.items()}
    return tree.to(device) if isinstance(tree, torch.Tensor) else tree
