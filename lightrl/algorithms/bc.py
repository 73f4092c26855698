"""Behaviour cloning: Pomerleau (1991), https://doi.org/10.1162/neco.1991.3.1.88."""

import math

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.offline import Offline
from lightrl.config.schedules import Linear
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.networks import PolicyInput, Trunk, mlp
from lightrl.networks.trunk import checked
from lightrl.optim.loss import Loss
from lightrl.policies import StochasticPolicy

_LEAST_LOG_STD = math.log(0.05)  # or it would shrink without end on a deterministic teacher


class BC(Offline):
    """Makes the logged actions as likely as it can. It needs no rewards."""

    default_settings = {"lr": Linear(1e-3, 0.0)}
    _without = (*Offline._without, "critic_lr", "gamma", "n_step")
    _needs_rewards = False
    policy: StochasticPolicy

    def loss(self, batch: TensorDict) -> Loss:
        """The term `cloning`. Outputs `features` and `log_prob`."""
        features = (
            self.features(batch)[0] if self.core else self.policy.trunk.unroll(PolicyInput.of(batch), torch.empty(0))
        )
        log_prob = log_likelihood(self.policy, features, batch)
        return Loss({"cloning": -log_prob}, {"features": features, "log_prob": log_prob})

    def learn(self, batch: TensorDict) -> None:
        super().learn(batch)
        keep_some_spread(self.policy)

    def build(self, spaces: Spaces) -> None:
        trunk = Trunk(spaces, self.architecture)
        self.policy = self.make_policy(spaces, trunk, checked(self.make_head, trunk.size, spaces.actions.size))

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> StochasticPolicy:
        return cloning_policy(spaces, trunk, head)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """From [B, T, features] to [B, T, outputs] logits, or means of continuous actions before their tanh."""
        return mlp(features, self.hidden, outputs, self.architecture.activation)


def cloning_policy(spaces: Spaces, trunk: Trunk, head: nn.Module) -> StochasticPolicy:
    return StochasticPolicy(spaces, trunk, head, squash_mean=spaces.actions.bounded)


def log_likelihood(policy: StochasticPolicy, features: Tensor, batch: TensorDict) -> Tensor:
    return policy.distribution(policy.head(features), batch.get(MASK_KEY, None)).log_prob(batch["action"])


def keep_some_spread(policy: StochasticPolicy) -> None:
    if policy.spaces.actions.floats:
        policy.log_std.data.clamp_(min=_LEAST_LOG_STD)
