"""A stochastic actor and a state-value critic, as the on-policy methods and IMPALA have."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightrl.algorithms.agent import Agent
from lightrl.config import checks
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.networks.distributions import Distribution
from lightrl.networks.layers import mlp
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.heads import StochasticPolicy


class ActorCritic(Agent):
    """Args:
    entropy_cost: the weight of the entropy bonus.
    value_cost: the weight of the critic's squared error.
    initial_std: the first deviation of continuous actions, where 1 is half their range.
    **settings: those of `Agent`.
    """

    policy: StochasticPolicy

    def __init__(
        self,
        *,
        entropy_cost: Rate = 0.01,
        value_cost: Rate = 0.5,
        initial_std: float = 0.5,
        max_grad_norm: float | None = 0.5,
        **settings: Any,
    ) -> None:
        super().__init__(max_grad_norm=max_grad_norm, **settings)
        self.entropy_cost = check_rate("entropy_cost", entropy_cost)
        self.value_cost = check_rate("value_cost", value_cost)
        self.initial_std = checks.positive("initial_std", initial_std)

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(spaces, self.architecture, self.initial_std)
        self.critic = mlp(self.policy.trunk.size, self.policy.head_widths, 1, self.architecture.activation, 1.0)

    def configure_optimizers(self) -> Optimizer:
        critic = set(self.critic.parameters())
        if self.critic_lr is None:
            return self.make_optimizer(self.parameters())
        return self.make_optimizer((p for p in self.parameters() if p not in critic), self.critic.parameters())

    def features(self, batch: TensorDict) -> Tensor:
        state = batch["state"][:, 0] if self.core else torch.empty(0)
        return self.policy.trunk.unroll(PolicyInput.of(batch), state)

    def evaluate_actions(self, batch: TensorDict) -> tuple[Distribution, dict[str, Tensor]]:
        """The present policy at each step, and a loss's `features`, `logits`, `log_prob`, `entropy` and `value`."""
        features = self.features(batch)
        logits, value = self.policy.head(features), self.critic(features).squeeze(-1)
        policy = self.policy.distribution(logits, batch.get(MASK_KEY, None))
        log_prob, entropy = policy.log_prob(batch["action"]), policy.entropy()
        self.record("entropy", entropy, batch["weight"])
        return policy, {
            "features": features,
            "logits": logits,
            "log_prob": log_prob,
            "entropy": entropy,
            "value": value,
        }

    @torch.no_grad()
    def next_values(self, after: TensorDict, value: Tensor) -> Tensor:
        """The following step's value serves, except at a time limit and at the rollout's end."""
        unknown = after["truncated"].clone()
        unknown[:, -1] = True
        if unknown.is_meta:  # no data to select by
            return value
        where = unknown.nonzero(as_tuple=True)
        inputs = PolicyInput.of(after).map(lambda tensor: tensor[where].unsqueeze(1))
        features, _ = self.policy.trunk(inputs, after["state"][where] if self.core else torch.empty(0))
        return value.roll(-1, 1).index_put_(where, self.critic(features).flatten())
