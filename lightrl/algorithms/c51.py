"""Categorical DQN: Bellemare et al. (2017), https://arxiv.org/abs/1707.06887."""

import math
from typing import Any, Unpack

import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.distributional import ReturnsHead, taken_and_next
from lightrl.algorithms.dqn import DQN
from lightrl.algorithms.hooks import Run
from lightrl.algorithms.settings import DQNSettings
from lightrl.config import checks
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.functional import categorical_projection
from lightrl.networks import PolicyInput
from lightrl.networks.values import QNetwork
from lightrl.optim.loss import Loss
from lightrl.runtime import notes


class C51(DQN):
    """Learns each action's distribution of returns, as the probabilities of evenly spaced atoms.

    Args:
        atoms: how many.
        v_min: the lowest. The atoms must span the discounted return, after `reward_scale`.
        v_max: the highest.
    """

    _without = ("huber",)

    def __init__(
        self, *, atoms: int = 101, v_min: float = -100.0, v_max: float = 100.0, **settings: Unpack[DQNSettings]
    ) -> None:
        super().__init__(**settings)
        self.outputs_per_action = checks.whole("atoms", atoms, 2)
        self.v_min, self.v_max = checks.number("v_min", v_min, -math.inf), checks.number("v_max", v_max, -math.inf)
        if self.v_min >= self.v_max:
            raise UsageError(f"v_min ({v_min}) must be below v_max ({v_max}).")

    def make_q_network(self, spaces: Spaces) -> QNetwork:
        network, size = super().make_q_network(spaces), self.outputs_per_action
        return QNetwork(network.trunk, ReturnsHead(network.head, size, torch.linspace(self.v_min, self.v_max, size)))

    def inspect(self, features: Tensor, inputs: PolicyInput, action: Tensor) -> dict[str, Tensor]:
        return super().inspect(features, inputs, action) | self.policy.head.inspect(features)  # type: ignore[operator]

    def loss(self, batch: TensorDict) -> Loss:
        """The term `q`, a cross-entropy. Outputs `features`, the [B, L, atoms] `logits` and `target`, and `error`."""
        features, logits, next_logits = taken_and_next(self, batch)
        support, probs = self.policy.head.get_buffer("support"), next_logits.softmax(-1)
        returns = self.reward(batch).unsqueeze(-1) + batch["next", "discount"].unsqueeze(-1) * support
        target = categorical_projection(returns, probs, support)
        cross_entropy = -(target * logits.log_softmax(-1)).sum(-1)
        self.record(
            "clipped", (probs * (returns - returns.clamp(self.v_min, self.v_max)).abs()).sum(-1), batch["weight"]
        )
        kl = cross_entropy.detach() + torch.xlogy(target, target).sum(-1)
        return Loss({"q": cross_entropy}, {"features": features, "logits": logits, "target": target, "error": kl})

    def on_metrics(self, run: Run, row: dict[str, float]) -> None:
        if self.clock.progress > 0.5 and row.get("stats/clipped", 0) > (self.v_max - self.v_min) / 400:
            notes.warn(
                "support",
                f"Returns reach beyond the atoms, from {self.v_min:g} to {self.v_max:g}, and are clipped. Widen v_min "
                "and v_max, lower reward_scale, or use QRDQN, which needs no range.",
            )

    @classmethod
    def fixed_at_start(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return super().fixed_at_start(settings) | {name: settings.get(name) for name in ("v_min", "v_max")}
