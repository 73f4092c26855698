"""Soft actor-critic with a learned temperature: Haarnoja et al. (2018), https://arxiv.org/abs/1812.05905."""

import math
from typing import Any, Unpack

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.q_actor_critic import QActorCritic
from lightrl.algorithms.settings import QActorCriticSettings
from lightrl.config import checks
from lightrl.envs.spaces import Spaces
from lightrl.networks.trunk import Trunk
from lightrl.optim.loss import Loss
from lightrl.policies.heads import SquashedPolicy


class SAC(QActorCritic):
    """Maximises the return plus the policy's entropy, weighted by a temperature.

    Args:
        temperature: its first value.
        learn_temperature: move it so that the entropy meets `target_entropy`.
        target_entropy: of actions scaled to -1..1. None is minus the number of action dimensions.
    """

    policy: SquashedPolicy
    outputs_per_action = 2

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        learn_temperature: bool = True,
        target_entropy: float | None = None,
        **settings: Unpack[QActorCriticSettings],
    ) -> None:
        super().__init__(**settings)
        log_temperature = torch.tensor(math.log(checks.positive("temperature", temperature)))
        self.log_temperature = nn.Parameter(log_temperature, checks.flag("learn_temperature", learn_temperature))
        self.target_entropy = (
            None if target_entropy is None else checks.number("target_entropy", target_entropy, -math.inf)
        )

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> SquashedPolicy:
        return SquashedPolicy(spaces, trunk, head)

    def actor_parameters(self) -> list[Tensor]:
        return [*super().actor_parameters(), self.log_temperature]

    def next_value(self, next_features: Tensor) -> Tensor:
        action, log_prob = self.policy.gaussian(next_features).sample_squashed()
        return self.target_critics(next_features, action).amin(0) - self.log_temperature.exp() * log_prob

    def actor_loss(self, batch: TensorDict, features: Tensor) -> Loss:
        """Terms `actor` and `temperature`. Outputs `action` and `log_prob`."""
        action, log_prob = self.policy.gaussian(features).sample_squashed()
        temperature, entropy = self.log_temperature.detach().exp(), -log_prob.detach()
        terms = {"actor": temperature * log_prob - self.critics(features, action).amin(0)}
        if self.log_temperature.requires_grad:
            target = -action.shape[-1] if self.target_entropy is None else self.target_entropy
            terms["temperature"] = self.log_temperature * (entropy - target)
        self.record("entropy", entropy, batch["weight"])
        self.record("temperature", temperature)
        return Loss(terms, {"action": action, "log_prob": log_prob})

    @classmethod
    def fixed_at_start(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return super().fixed_at_start(settings) | {n: settings.get(n) for n in ("temperature", "learn_temperature")}
