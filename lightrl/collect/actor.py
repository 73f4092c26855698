"""A policy at work in rows of environments that give arrays, for training and for evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from lightrl.aliases import PolicyState
from lightrl.envs.spaces import Tree
from lightrl.envs.step import Observation, Step, map_tree, take_rows, with_rows, write_rows
from lightrl.errors import RunError
from lightrl.fast import switch
from lightrl.fast.numpy_policy import NumpyPolicy, numpy_policy_of
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy, on_device, step_input
from lightrl.runtime import noise

EMPTY_MASK = "action_mask forbids every action in an episode that has not ended. End it, or allow one."
Arrays = dict[str, np.ndarray]


class Actor:
    """Calls `Policy.step`. A rollout needs what the policy perceived, so the actor works that out too, on arrays.

    With fast paths on, the policy is then spared doing it again, and only its `forward` is called. A method that is
    given `rows` takes and gives those alone, as a team needs, and also calls `forward`.

    Args:
        first: the number of its first environment, among the `total` of the whole run.

    Attributes:
        inputs: what the policy's networks read next, as [N, ...] arrays.
        sources: what those were made from: the observation, the reward, and the previous view and action.
        action: the latest, in the policy's form.
        state: the policy's state before `inputs`, but for what they already hold.
    """

    def __init__(
        self, policy: Policy, observation: Observation, num_envs: int, first: int = 0, total: int | None = None
    ) -> None:
        self.policy, self.num_envs, self.device = policy, num_envs, policy.device
        self._preprocessor, actions = policy.preprocessor, policy.spaces.actions
        self.state = without_memory(initial_state(policy, num_envs, first, total))
        self._calls_step = not switch.is_on() or getattr(policy.step, "__func__", None) is not Policy.step
        self._numpy_policy: NumpyPolicy | None = None
        self._first_options = np.cumsum([0, *actions.choices[:-1]])
        own = self._preprocessor.own(observation.values)
        self.inputs = self._preprocessor.begin(own, observation.mask, np.ones(num_envs, bool))
        self.action = np.zeros((num_envs, *actions.shape), np.float32 if actions.floats else np.int64)
        no_action = np.zeros((num_envs, actions.size), np.float32)
        self.sources: tuple[Tree, ...] | None = own, np.zeros(num_envs), self.inputs.observation, no_action

    @property
    def core_state(self) -> Tree:
        """[N, state_size], as an array or a tensor."""
        return self.state["core"] if self._numpy_policy is None else self._numpy_policy.core

    @contextmanager
    def exploring(self) -> Iterator[None]:
        """For steps of training, of all rows, between which the weights do not change."""
        self._numpy_policy = numpy_policy_of(self.policy, self.state)
        if self._numpy_policy is None:
            with self.policy.acting():
                yield
            return
        try:
            yield  # none of its layers has an eval mode
        finally:
            self.state, self._numpy_policy = self._numpy_policy.state(), None

    def begin(self, observation: Observation, rows: np.ndarray) -> None:
        """Starts episodes in these rows."""
        self.check_mask(observation.mask)
        own = self._preprocessor.own(observation.values)
        write_rows(self.inputs, rows, self._preprocessor.begin(own, observation.mask, np.ones(len(rows), bool)))

    def act(
        self, *, explore: bool, epsilon: float = 0.0, rows: np.ndarray | None = None, policy: Policy | None = None
    ) -> tuple[np.ndarray, Arrays]:
        """Actions in the policy's form, and its extras. Call it in `exploring` or `policy.acting`.

        Args:
            epsilon: the probability of a random action.
            policy: another with the same spaces and state, such as a snapshot, to act in its place.
        """
        inputs = self.inputs if rows is None else take_rows(self.inputs, rows)
        if self._numpy_policy is None:
            action, extras = self._act(policy or self.policy, inputs, rows, explore)
        else:
            action, extras = self._numpy_policy.explore(inputs)
        if epsilon and (is_random := noise.generator().random(len(action)) < epsilon).any():
            drawn = self.policy.spaces.actions.random(len(action), inputs.mask, noise.generator())
            action = with_rows(action, is_random, drawn[is_random])
        if rows is None:
            self.action = action
        else:
            self.action[rows] = action
        return action, extras

    @torch.inference_mode()
    def _act(
        self, policy: Policy, inputs: PolicyInput, rows: np.ndarray | None, explore: bool
    ) -> tuple[np.ndarray, Arrays]:
        if rows is None and self._calls_step and self.sources is not None:
            observation, reward, *previous = self.sources
            memory = {key: on_device(each, self.device) for key, each in self._preprocessor.memory(*previous).items()}
            given = step_input(observation, inputs.is_init, reward, inputs.mask, self.device)
            action, extras, state = policy.step(given, self.state | memory, explore)
            self.state = without_memory(state)
        else:
            tensors = inputs.map(lambda array: torch.from_numpy(array[:, None]))
            if self.device.type != "cpu":
                tensors = tensors.map(lambda tensor: tensor.to(self.device))
            if rows is None or not (policy.state_size or len(self.state) > 1):
                action, extras, self.state = policy(tensors, self.state, explore)
            else:
                places = torch.from_numpy(rows)
                action, extras, state = policy(tensors, take_rows(self.state, places), explore)
                _write_state(self.state, self.num_envs, places, state)
            action, extras = policy.without_time(action, extras, len(inputs.is_init))
        # An extra may be a view of a state that the policy goes on to change.
        return action.numpy(force=True), {name: values.numpy(force=True).copy() for name, values in extras.items()}

    def observe(self, step: Step[np.ndarray], rows: np.ndarray | None = None) -> PolicyInput:
        """Takes in a step of the environments. Returns what the action led to, before any reset."""
        preprocessor, final, observation = self._preprocessor, step.final_observation, step.observation
        view, action = self.inputs.observation, None
        if preprocessor.is_recurrent:
            action = preprocessor.encode(self.action if rows is None else self.action[rows])
        if preprocessor.kept and rows is not None:
            view = take_rows(view, rows)
        own, ended = preprocessor.own(observation.values), step.terminated | step.truncated
        nowhere, starts = np.zeros(len(ended), bool), ended if step.valid is None else ended | ~step.valid
        led_to = preprocessor.own(final.values)
        next_inputs = preprocessor.advance(led_to, final.mask, nowhere, view, action, step.reward)
        if observation.mask is not None:
            # An environment that resets on its next step still shows the last mask, which may well be empty.
            self.check_mask(observation.mask if step.valid is None else observation.mask[~ended])
        if rows is not None:  # they start anew by `begin`
            write_rows(self.inputs, rows, next_inputs)
            return next_inputs
        self.inputs, self.sources = next_inputs, (own, step.reward, view, action)
        if np.count_nonzero(starts):
            self.inputs = preprocessor.restart(preprocessor.begin(own, observation.mask, starts), next_inputs)
        return next_inputs

    def check_mask(self, mask: np.ndarray | None) -> None:
        if mask is not None and not np.logical_or.reduceat(mask, self._first_options, axis=1).all():
            raise RunError(EMPTY_MASK)

    def save(self) -> tuple[object, ...]:
        """All but the core's state, to be pickled."""
        own = {key: each for key, each in self.state.items() if key not in ("core", "exploration")}
        exploration = self.state.get("exploration", {})
        return self.inputs._asdict(), _moved(exploration, "cpu"), _moved(own, "cpu"), self.sources

    def load(
        self,
        core: torch.Tensor,
        inputs: dict[str, Tree],
        exploration: PolicyState,
        own: PolicyState | None = None,
        sources: tuple[Tree, ...] | None = None,
    ) -> None:
        """Format 1 had the first three alone, and arrays in `exploration`."""
        self.inputs, self.sources = PolicyInput(**inputs), sources
        self.state |= _moved({"core": core, **(own or {})}, self.device)
        if "exploration" in self.state:
            self.state["exploration"] |= map_tree(torch.as_tensor, exploration)


def initial_state(policy: Policy, rows: int, first: int, total: int | None) -> PolicyState:
    """For `rows` of a run's `total` environments, from the number `first` on."""
    state = policy.initial_state(rows)
    if "rank" in state.get("exploration", ()):
        rank = state["exploration"]["rank"]
        state["exploration"] |= {"rank": first + rank, "total": torch.full_like(rank, total or rows)}
    return state


def without_memory(state: PolicyState) -> PolicyState:
    return {key: each for key, each in state.items() if key not in ("frames", "action")}


def _moved(state: PolicyState, device: torch.device | str) -> PolicyState:
    return map_tree(lambda each: each.to(device) if isinstance(each, torch.Tensor) else each, state)


def _write_state(whole: PolicyState, count: int, rows: torch.Tensor, part: PolicyState) -> None:
    """`whole` has `count` rows. An exploration strategy may have added to `part`."""
    for key, new in part.items():
        if isinstance(new, dict):
            _write_state(whole.setdefault(key, {}), count, rows, new)
        elif isinstance(new, torch.Tensor):
            if key not in whole:
                whole[key] = new.new_zeros(count, *new.shape[1:])
            whole[key][rows] = new.to(whole[key])
        else:
            whole[key] = new
