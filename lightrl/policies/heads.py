"""Kinds of policy: a distribution for policy gradients, a deterministic action, and a squashed Gaussian."""

import math

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from lightrl.envs.spaces import Spaces
from lightrl.networks.distributions import Categorical, Distribution, Gaussian, Hybrid, MultiCategorical
from lightrl.networks.layers import FirstFeatures
from lightrl.networks.trunk import Trunk
from lightrl.policies.base import LOG_PROB, Extras, Policy
from lightrl.runtime import noise

LOG_STD_LIMITS = (-20, 2)


class StochasticPolicy(Policy):
    """Its `head` gives the logits of choices, or the mean of a Gaussian whose deviation is the same in every state.

    Args:
        initial_std: the first value of that deviation, which is learned.
        squash_mean: the mean is the tanh of the head's output.
    """

    def __init__(
        self, spaces: Spaces, trunk: Trunk, head: nn.Module, initial_std: float = 0.5, *, squash_mean: bool = False
    ) -> None:
        super().__init__(spaces, trunk, head)
        self.squash_mean = squash_mean
        if spaces.actions.floats:
            self.log_std = nn.Parameter(torch.full((spaces.actions.floats,), math.log(initial_std)))

    def distribution(self, logits: Tensor, mask: Tensor | None) -> Distribution:
        """From the head's output, which for continuous actions is the mean."""
        return self._distribution(logits, self.log_std if self.spaces.actions.floats else None, mask)

    def probabilities(self, features: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        if not self.spaces.actions.choices:
            return {}
        distribution = self.distribution(self.head(features), mask)
        choices = getattr(distribution, "choices", distribution)
        return {"probs": torch.cat([part.log_probs.exp() for part in getattr(choices, "parts", [choices])], -1)}

    def behaviour(self, logits: Tensor) -> Tensor:
        """The head's output with any logarithms of deviations: all that `recorded_distribution` needs."""
        if not self.spaces.actions.floats:
            return logits
        return torch.cat([logits, self.log_std.expand(*logits.shape[:-1], -1)], -1)

    def recorded_distribution(self, behaviour: Tensor, mask: Tensor | None) -> Distribution:
        if not (actions := self.spaces.actions).floats:
            return self.distribution(behaviour, mask)
        return self._distribution(behaviour[..., : -actions.floats], behaviour[..., -actions.floats :], mask)

    def _distribution(self, logits: Tensor, log_std: Tensor | None, mask: Tensor | None) -> Distribution:
        actions = self.spaces.actions
        if log_std is None:
            is_one = isinstance(actions.space, Discrete)
            return Categorical(logits, mask) if is_one else MultiCategorical(logits, actions.choices, mask)
        if actions.continuous:
            return Gaussian(logits.tanh() if self.squash_mean else logits, log_std)
        logits, mean = logits.split_with_sizes([actions.options, actions.floats], -1)
        return Hybrid(
            MultiCategorical(logits, actions.choices, mask),
            Gaussian(mean.tanh() if self.squash_mean else mean, log_std),
        )

    def choose(self, features: Tensor, mask: Tensor | None, explore: bool) -> tuple[Tensor, Extras]:
        return self._choose(self.head(features), mask, explore)

    def _choose(self, logits: Tensor, mask: Tensor | None, explore: bool) -> tuple[Tensor, Extras]:
        distribution = self.distribution(logits, mask)
        if not explore:
            return distribution.mode(), {}
        action = distribution.sample()
        return action, {LOG_PROB: distribution.log_prob(action)}


class GreedyPolicy(StochasticPolicy):
    """Always takes the likeliest action, for methods that explore in the space of weights."""

    def __init__(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> None:
        super().__init__(spaces, trunk, head, 1.0)
        if spaces.actions.floats:
            self.log_std.requires_grad_(False)

    def choose(self, features: Tensor, mask: Tensor | None, explore: bool) -> tuple[Tensor, Extras]:
        return super().choose(features, mask, False)


class RecordingPolicy(StochasticPolicy):
    """Carries its critic, and gives as extras those of these that `recorded` names.

    `behaviour` holds the distribution's parameters, `state_value` the critic's value, and `features` what `compared`
    gives.
    """

    critic: nn.Module
    projection: Tensor | None

    def __init__(self, spaces: Spaces, trunk: Trunk, head: nn.Module, initial_std: float) -> None:
        super().__init__(spaces, trunk, head, initial_std)
        self.recorded: tuple[str, ...] = ()
        self.register_buffer("projection", None)

    @torch.no_grad()
    def project_features(self, size: int) -> None:
        """From now on `compared` gives this many, by a fixed random map."""
        width = self.compared(torch.zeros(2, self.trunk.size)).shape[-1]
        self.projection = torch.randn(width, size) / math.sqrt(width)

    def compared(self, features: Tensor) -> Tensor:
        """From the trunk's features, the input of the head's last layer, or of a head that is not a sequence."""
        head = self.head.module if isinstance(self.head, FirstFeatures) else self.head
        for layer in list(head)[:-1] if isinstance(head, nn.Sequential) else ():
            features = layer(features)
        return (features if self.projection is None else features @ self.projection).float()

    def choose(self, features: Tensor, mask: Tensor | None, explore: bool) -> tuple[Tensor, Extras]:
        logits = self.head(features)
        action, extras = self._choose(logits, mask, explore)
        return action, extras | {name: self._record(name, features, logits) for name in self.recorded if explore}

    def _record(self, name: str, features: Tensor, logits: Tensor) -> Tensor:
        if name == "behaviour":
            return self.behaviour(logits)
        return self.critic(features).squeeze(-1) if name == "state_value" else self.compared(features)


class BoundedPolicy(Policy):
    """Continuous actions from -1 to 1, uniformly random in the warm-up. A subclass defines `best` and `explore`."""

    warming_up: Tensor

    def __init__(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> None:
        super().__init__(spaces, trunk, head)
        self.register_buffer("warming_up", torch.tensor(False))

    def choose(self, features: Tensor, mask: Tensor | None, explore: bool) -> tuple[Tensor, Extras]:
        if not explore:
            return self.best(features), {}
        action = self.explore(features)
        return torch.where(self.warming_up, 2 * noise.uniform_like(action) - 1, action), {}

    def best(self, features: Tensor) -> Tensor:
        """The [B, T, size] actions of evaluation."""
        raise NotImplementedError

    def explore(self, features: Tensor) -> Tensor:
        """Those of training. They are not used while `warming_up` is true."""
        raise NotImplementedError


class DeterministicPolicy(BoundedPolicy):
    """That of DDPG and TD3. It explores by adding Gaussian noise of deviation `noise`."""

    noise: Tensor

    def __init__(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> None:
        super().__init__(spaces, trunk, head)
        self.register_buffer("noise", torch.tensor(0.0))

    def best(self, features: Tensor) -> Tensor:
        return self.squash(self.head(features))

    def squash(self, outputs: Tensor) -> Tensor:
        """From the outputs of the head, or of its target network, to actions."""
        return outputs.tanh()

    def explore(self, features: Tensor) -> Tensor:
        action = self.best(features)
        return action.addcmul(self.noise, noise.normal_like(action)).clamp(-1, 1)


class SquashedPolicy(BoundedPolicy):
    """That of SAC: tanh of a Gaussian. Its `head` gives the means, and then the logarithms of the deviations."""

    def gaussian(self, features: Tensor) -> Gaussian:
        """Its `sample_squashed()` gives actions with gradients, and their log-probabilities."""
        mean, log_std = self.head(features).chunk(2, -1)
        return Gaussian(mean, log_std.clamp(*LOG_STD_LIMITS))

    def best(self, features: Tensor) -> Tensor:
        return self.gaussian(features).mean.tanh()

    def explore(self, features: Tensor) -> Tensor:
        return self.gaussian(features).sample().tanh()
