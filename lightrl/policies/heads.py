"""Kinds of policy: a distribution for policy gradients, a deterministic action, and a squashed Gaussian."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from lightrl.envs.spaces import Spaces
from lightrl.fast.mirror import Mirror, mirror_of
from lightrl.networks.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
    draw_categorical,
    draw_gaussian,
)
from lightrl.networks.layers import is_hooked, mlp
from lightrl.networks.trunk import Architecture, PolicyInput, Trunk
from lightrl.policies.actor import ExplorationState
from lightrl.policies.base import Policy
from lightrl.runtime import noise


class StochasticPolicy(Policy):
    """Categorical choices, or a Gaussian whose deviation is learned but the same in every state.

    With a core the `hidden` layers come before it and the head is linear. Without one they are the head's own, so a
    value head built on the same trunk shares no layers with it but the encoder's.
    """

    def __init__(self, spaces: Spaces, architecture: Architecture, initial_std: float) -> None:
        super().__init__(spaces, Trunk(spaces, architecture, architecture.hidden))
        self.head_widths = () if architecture.core else architecture.hidden
        self.head = mlp(self.trunk.size, self.head_widths, spaces.actions.size, architecture.activation, 0.01)
        if spaces.actions.continuous:
            self.log_std = nn.Parameter(torch.full((spaces.actions.size,), math.log(initial_std)))

    def distribution(self, logits: Tensor, mask: Tensor | None) -> Distribution:
        """From the head's output, which for continuous actions is the mean."""
        if self.spaces.actions.continuous:
            return Gaussian(logits, self.log_std)
        if isinstance(self.spaces.action, Discrete):
            return Categorical(logits, mask)
        return MultiCategorical(logits, self.spaces.actions.choices, mask)

    def choose(self, features: Tensor, mask: Tensor | None, greedy: bool) -> tuple[Tensor, Tensor]:
        distribution = self.distribution(self.head(features), mask)
        action = distribution.mode() if greedy else distribution.sample()
        return action, distribution.log_prob(action)

    def mirror(self, rows: int) -> Mirror | None:
        is_stock = type(self) is StochasticPolicy and isinstance(self.spaces.action, Box | Discrete)
        return mirror_of(self.trunk, self.head, rows) if is_stock and not is_hooked(self) else None

    def choose_from(
        self, outputs: np.ndarray, inputs: PolicyInput, habits: ExplorationState
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.spaces.actions.continuous:
            return draw_gaussian(outputs, self.log_std.numpy(force=True))
        return draw_categorical(outputs, inputs.mask)


class GreedyPolicy(StochasticPolicy):
    """Always takes the likeliest action, for methods that explore in the space of weights."""

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__(spaces, architecture, 1.0)
        if spaces.actions.continuous:
            self.log_std.requires_grad_(False)

    def choose(self, features: Tensor, mask: Tensor | None, greedy: bool) -> tuple[Tensor, Tensor]:
        action = self.distribution(self.head(features), mask).mode()
        return action, features.new_zeros(features.shape[:2])


class RecordingPolicy(StochasticPolicy):
    """Carries its critic, and adds to each step of a rollout those of these keys that `recorded` names.

    `behaviour` holds the distribution's parameters, `state_value` the critic's value, and `features` what `compared`
    gives.
    """

    projection: Tensor | None

    def __init__(
        self, spaces: Spaces, architecture: Architecture, initial_std: float, feature_size: int | None
    ) -> None:
        super().__init__(spaces, architecture, initial_std)
        self.critic = mlp(self.trunk.size, self.head_widths, 1, architecture.activation, 1.0)
        self.recorded: tuple[str, ...] = ()
        width = (self.trunk.size, *self.head_widths)[-1]
        projection = None if feature_size is None else torch.randn(width, feature_size) / math.sqrt(width)
        self.register_buffer("projection", projection)

    def compared(self, features: Tensor) -> Tensor:
        """From the trunk's features, the input of the policy's last layer, projected if a size was given."""
        for layer in list(self.head)[:-1]:
            features = layer(features)
        return (features if self.projection is None else features @ self.projection).float()

    def recorded_distribution(self, behaviour: Tensor, mask: Tensor | None) -> Distribution:
        return (
            Gaussian(*behaviour.chunk(2, -1)) if self.spaces.actions.continuous else self.distribution(behaviour, mask)
        )

    def behave(
        self, inputs: PolicyInput, state: Tensor, habits: ExplorationState
    ) -> tuple[np.ndarray, np.ndarray, Tensor]:
        features, state = self.trunk(inputs, state)
        logits = self.head(features)
        distribution = self.distribution(logits, inputs.mask)
        action = distribution.sample()
        habits.notes = {name: self._note(name, features, logits).numpy(force=True)[:, 0] for name in self.recorded}
        return action.numpy(force=True)[:, 0], distribution.log_prob(action).numpy(force=True)[:, 0], state

    def _note(self, name: str, features: Tensor, logits: Tensor) -> Tensor:
        if name == "behaviour":
            return torch.cat([logits, self.log_std.expand_as(logits)], -1) if self.spaces.actions.continuous else logits
        return self.critic(features).squeeze(-1) if name == "state_value" else self.compared(features)


class BoundedPolicy(Policy):
    """Continuous actions from -1 to 1, uniformly random while `warming_up`. The `hidden` layers follow the core."""

    warming_up: Tensor

    def __init__(self, spaces: Spaces, architecture: Architecture, outputs: int) -> None:
        super().__init__(spaces, Trunk(spaces, architecture, (architecture.core_size,), skip_core=True))
        self.head = mlp(self.trunk.size, architecture.hidden, outputs, architecture.activation, None)
        self.register_buffer("warming_up", torch.tensor(False))

    def choose(self, features: Tensor, mask: Tensor | None, greedy: bool) -> tuple[Tensor, Tensor]:
        if greedy:
            action = self.best(features)
        elif self.warming_up:
            action = 2 * noise.uniform_like(features.new_empty(*features.shape[:2], self.spaces.actions.size)) - 1
        else:
            action = self.explore(features)
        return action, action.new_zeros(action.shape[:2])

    def best(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def explore(self, features: Tensor) -> Tensor:
        raise NotImplementedError


class DeterministicPolicy(BoundedPolicy):
    """Explores by adding Gaussian noise of deviation `noise`."""

    noise: Tensor

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__(spaces, architecture, spaces.actions.size)
        self.register_buffer("noise", torch.tensor(0.0))

    def best(self, features: Tensor) -> Tensor:
        return self.head(features).tanh()

    def explore(self, features: Tensor) -> Tensor:
        action = self.best(features)
        return action.addcmul(self.noise, noise.normal_like(action)).clamp(-1, 1)


class SquashedPolicy(BoundedPolicy):
    """tanh of a Gaussian whose deviation depends on the state, and starts near 1."""

    def __init__(self, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__(spaces, architecture, 2 * spaces.actions.size)

    def gaussian(self, features: Tensor) -> Gaussian:
        mean, log_std = self.head(features).chunk(2, -1)
        return Gaussian(mean, log_std.clamp(-20, 2))

    def best(self, features: Tensor) -> Tensor:
        return self.gaussian(features).mean.tanh()

    def explore(self, features: Tensor) -> Tensor:
        return self.gaussian(features).sample().tanh()
