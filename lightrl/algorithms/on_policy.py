"""The on-policy loop: estimate advantages for a fresh rollout, learn from it, and throw it away."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.actor_critic import ActorCritic
from lightrl.algorithms.base import Loss
from lightrl.config import checks
from lightrl.functional import explained_variance, generalized_advantages, standardize, value_loss


class OnPolicy(ActorCritic):
    """An actor and a state-value critic. A subclass defines `policy_loss`.

    Args:
        gae_lambda: GAE's trade between bias (0) and variance (1) in the advantages.
        value_lambda: the same for the critic's target: 1 is the discounted return, and None follows `gae_lambda`.
        normalize_advantages: standardise them over each rollout.
        **settings: those of `ActorCritic` and `Agent`.
    """

    def __init__(
        self,
        *,
        gae_lambda: float = 0.95,
        value_lambda: float | None = 1.0,
        normalize_advantages: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.gae_lambda = checks.fraction("gae_lambda", gae_lambda)
        self.value_lambda = self.gae_lambda if value_lambda is None else checks.fraction("value_lambda", value_lambda)
        self.normalize_advantages = checks.flag("normalize_advantages", normalize_advantages)

    def update(self, batch: TensorDict) -> None:
        self.track_lag(batch)
        self.track_rewards(batch)
        self.learn(batch)
        self.track_observations(batch)  # last, so that the loss scales observations as the acting policy did

    def learn(self, batch: TensorDict) -> None:
        self.optimize(self.loss(batch), batch, max_grad_norm=self.max_grad_norm)

    def loss(self, batch: TensorDict) -> Loss:
        """Terms `policy`, `value` and `entropy`, and the outputs of `evaluate_actions`."""
        _, outputs = self.evaluate_actions(batch)
        log_prob, value = outputs["log_prob"], outputs["value"]
        if "advantage" not in batch:
            self.add_targets(batch, value.detach())
        terms = {
            "policy": self.policy_loss(batch, log_prob),
            "value": self.now(self.value_cost) * self.value_loss(batch, value),
        }
        if entropy_cost := self.now(self.entropy_cost):
            terms["entropy"] = -entropy_cost * outputs["entropy"]
        return Loss(terms, outputs)

    def policy_loss(self, batch: TensorDict, log_prob: Tensor) -> Tensor:
        """[B, T], from the log-probabilities of the taken actions and `batch["advantage"]`."""
        raise NotImplementedError

    def value_loss(self, batch: TensorDict, value: Tensor) -> Tensor:
        return value_loss(value, batch["value_target"])

    @torch.no_grad()
    def add_targets(self, rollout: TensorDict, value: Tensor) -> None:
        """Adds `state_value`, `advantage` and `value_target` to a whole rollout."""
        after, weight = rollout["next"], rollout["weight"] > 0
        reward, discount = self.scale_rewards(after["reward"]), self.gamma * ~after["terminated"]
        steps = (reward, discount, value, self.next_values(after, value), after["done"])
        advantage = surplus = generalized_advantages(*steps, gae_lambda=self.gae_lambda)
        if self.value_lambda != self.gae_lambda:
            surplus = generalized_advantages(*steps, gae_lambda=self.value_lambda)
        rollout["state_value"], rollout["value_target"] = value, value + surplus
        rollout["advantage"] = standardize(advantage, weight) if self.normalize_advantages else advantage
        self.record("explained_variance", explained_variance(value, rollout["value_target"], weight))
