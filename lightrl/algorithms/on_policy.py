"""The on-policy loop: estimate advantages for a fresh rollout, learn from it, and throw it away."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightrl import checks
from lightrl.algorithms.agent import Agent
from lightrl.algorithms.base import Loss
from lightrl.collect.source import Setup
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.functional import explained_variance, generalized_advantages, standardize, value_loss
from lightrl.networks.heads import StochasticPolicy
from lightrl.networks.layers import mlp
from lightrl.networks.trunk import Percept
from lightrl.schedules import Rate, check_rate


class OnPolicy(Agent):
    """An actor and a state-value critic. A subclass defines `policy_loss`.

    Args:
        gae_lambda: GAE's trade between bias (0) and variance (1) in the advantages.
        value_lambda: the same for the critic's target: 1 is the discounted return, and None follows `gae_lambda`.
        normalize_advantages: standardise them over each rollout.
        entropy_cost: the weight of the entropy bonus.
        value_cost: the weight of the critic's squared error.
        initial_std: the first deviation of continuous actions, where 1 is half their range.
        **settings: those of `Agent`.
    """

    policy: StochasticPolicy

    def __init__(
        self,
        *,
        gae_lambda: float = 0.95,
        value_lambda: float | None = 1.0,
        normalize_advantages: bool = False,
        entropy_cost: Rate = 0.01,
        value_cost: Rate = 0.5,
        initial_std: float = 0.5,
        max_grad_norm: float | None = 0.5,
        **settings: Any,
    ) -> None:
        super().__init__(max_grad_norm=max_grad_norm, **settings)
        self.gae_lambda = checks.fraction("gae_lambda", gae_lambda)
        self.value_lambda = self.gae_lambda if value_lambda is None else checks.fraction("value_lambda", value_lambda)
        self.normalize_advantages = checks.flag("normalize_advantages", normalize_advantages)
        self.entropy_cost = check_rate("entropy_cost", entropy_cost)
        self.value_cost = check_rate("value_cost", value_cost)
        self.initial_std = checks.positive("initial_std", initial_std)
        self._lagging = False

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(spaces, self.architecture, self.initial_std)
        self.critic = mlp(self.policy.trunk.size, self.policy.head_widths, 1, self.architecture.activation, 1.0)

    def configure_optimizers(self) -> Optimizer:
        critic = set(self.critic.parameters())
        if self.critic_lr is None:
            return self.make_optimizer(self.parameters())
        return self.make_optimizer((p for p in self.parameters() if p not in critic), self.critic.parameters())

    def begin_run(self, setup: Setup) -> list[str]:
        self._lagging = setup.asynchronous
        return super().begin_run(setup)

    def update(self, batch: TensorDict) -> None:
        if self._lagging:
            self.record("policy_lag", self.clock.updates - batch["collector", "policy_version"].float().mean())
        self.track_rewards(batch)
        self.learn(batch)
        self.track_observations(batch)  # last, so that the loss scales observations as the acting policy did

    def learn(self, batch: TensorDict) -> None:
        self.optimize(self.loss(batch), batch, max_grad_norm=self.max_grad_norm)

    def loss(self, batch: TensorDict) -> Loss:
        """Terms `policy`, `value` and `entropy`. Outputs `features`, `logits`, `log_prob`, `entropy` and `value`."""
        features = self.features(batch)
        logits, value = self.policy.head(features), self.critic(features).squeeze(-1)
        distribution = self.policy.distribution(logits, batch.get(MASK_KEY, None))
        log_prob, entropy = distribution.log_prob(batch["action"]), distribution.entropy()
        if "advantage" not in batch:
            self.add_targets(batch, value.detach())
        self.record("entropy", entropy, batch["weight"])
        terms = {
            "policy": self.policy_loss(batch, log_prob),
            "value": self.now(self.value_cost) * self.value_loss(batch, value),
        }
        if entropy_cost := self.now(self.entropy_cost):
            terms["entropy"] = -entropy_cost * entropy
        outputs = {"features": features, "logits": logits, "log_prob": log_prob, "entropy": entropy, "value": value}
        return Loss(terms, outputs)

    def policy_loss(self, batch: TensorDict, log_prob: Tensor) -> Tensor:
        """[B, T], from the log-probabilities of the taken actions and `batch["advantage"]`."""
        raise NotImplementedError

    def value_loss(self, batch: TensorDict, value: Tensor) -> Tensor:
        return value_loss(value, batch["value_target"])

    def features(self, batch: TensorDict) -> Tensor:
        state = batch["state"][:, 0] if self.core else torch.empty(0)
        return self.policy.trunk.unroll(Percept.of(batch), state)

    @torch.no_grad()
    def add_targets(self, rollout: TensorDict, value: Tensor) -> None:
        """Adds `state_value`, `advantage` and `value_target` to a whole rollout."""
        after, weight = rollout["next"], rollout["weight"] > 0
        reward, discount = self.scale_rewards(after["reward"]), self.gamma * ~after["terminated"]
        steps = (reward, discount, value, self._next_values(after, value), after["done"])
        advantage = surplus = generalized_advantages(*steps, gae_lambda=self.gae_lambda)
        if self.value_lambda != self.gae_lambda:
            surplus = generalized_advantages(*steps, gae_lambda=self.value_lambda)
        rollout["state_value"], rollout["value_target"] = value, value + surplus
        rollout["advantage"] = standardize(advantage, weight) if self.normalize_advantages else advantage
        self.record("explained_variance", explained_variance(value, rollout["value_target"], weight))

    def _next_values(self, after: TensorDict, value: Tensor) -> Tensor:
        """The following step's value serves, except at a time limit and at the rollout's end."""
        unknown = after["truncated"].clone()
        unknown[:, -1] = True
        if unknown.is_meta:  # no data to select by
            return value
        where = unknown.nonzero(as_tuple=True)
        percept = Percept.of(after).map(lambda tensor: tensor[where].unsqueeze(1))
        features, _ = self.policy.trunk(percept, after["state"][where] if self.core else torch.empty(0))
        return value.roll(-1, 1).index_put_(where, self.critic(features).flatten())
