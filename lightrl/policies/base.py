"""The part of an agent that acts. Workers, evaluation and `load_policy` get this, never the LightningModule."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightrl.envs.batched import Observation
from lightrl.envs.spaces import MASK_KEY, Misfit, Spaces
from lightrl.errors import UsageError
from lightrl.fast.mirror import Mirror
from lightrl.networks.modes import eval_mode
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.policies.actor import Actor, ExplorationState


class Policy(nn.Module):
    """Maps (observation, state) to (action, state). A feed-forward policy has an empty state."""

    def __init__(self, spaces: Spaces, trunk: Trunk) -> None:
        super().__init__()
        self.spaces, self.trunk = spaces, trunk
        self._actor: Actor | None = None
        self._starting = True

    def forward(self, inputs: PolicyInput, state: Tensor, *, greedy: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """[B, T, ...] actions, their [B, T] log-probabilities, and the state after the last step."""
        features, state = self.trunk(inputs, state)
        return *self.choose(features, inputs.mask, greedy), state

    @property
    def state_size(self) -> int:
        return self.trunk.state_size

    def behave(
        self, inputs: PolicyInput, state: Tensor, habits: ExplorationState
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """One exploring step: [N, ...] actions, their [N] log-probabilities, and the state. It may change `habits`."""
        action, log_prob, state = self(inputs, state)
        return action.numpy(force=True)[:, 0], log_prob.numpy(force=True)[:, 0], state

    def mirror(self, rows: int) -> Mirror | None:
        """Its network in NumPy, if it has a `choose_from` that explores with that as `behave` would."""
        return None

    def choose_from(
        self, outputs: np.ndarray, inputs: PolicyInput, habits: ExplorationState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Exploring actions and their log-probabilities, from the head's [N, _] outputs and [N, ...] arrays."""
        raise NotImplementedError

    def choose(self, features: Tensor, mask: Tensor | None, greedy: bool) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities, which are 0 for a policy that has none."""
        raise NotImplementedError

    @contextmanager
    def acting(self) -> Iterator[None]:
        """No dropout and no batch statistics. Gradients stay on, since an environment may take some of its own."""
        with eval_mode(self):
            yield

    def require_fit(self, spaces: Spaces, env: str) -> None:
        if differs := self.spaces.difference(spaces):
            raise UsageError(f"The policy was made for other spaces than those of {env}: {differs}.")

    def reset(self) -> None:
        """Call at the start of each episode. An episodic core keeps its memory of earlier episodes."""
        self._starting = True

    def act(self, observation: Any, reward: float = 0.0, *, action_mask: Any = None, greedy: bool = True) -> Any:
        """The action for one observation, both in the environment's own spaces.

        Args:
            observation: as the environment gave it.
            reward: the one that came with it. A recurrent policy reads it.
            action_mask: `info["action_mask"]`, for an environment that gives its masks there.
            greedy: take the likeliest action; otherwise sample as in training.
        """
        if action_mask is None and self.spaces.mask_in_observation:
            action_mask = observation[MASK_KEY]
        if action_mask is None and self.spaces.masked:
            raise UsageError('This policy was trained with action masks. Pass action_mask=info["action_mask"].')
        mask = None if action_mask is None else self.spaces.actions.mask([action_mask], 1, listed=True)
        try:
            obs = Observation(self.spaces.observations.batch([observation], 1, listed=True, strict=True), mask)
        except Misfit as error:
            raise UsageError(
                f"{error.finding} act takes one observation, not a batch, of the environment as it was trained on."
            ) from None
        if self._actor is None or self._actor.device != next(self.parameters()).device:
            self._actor = Actor(self, obs, 1)
        elif self._starting:
            self._actor.begin(obs)
        else:
            self._actor.advance(obs, np.array([reward], float))
        self._starting = False
        with self.acting():
            return self.spaces.actions.to_env(self._actor.act(greedy=greedy)[0])[0]
