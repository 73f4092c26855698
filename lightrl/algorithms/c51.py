"""Categorical DQN: Bellemare et al. (2017), https://arxiv.org/abs/1707.06887."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.distributional import ReturnsHead, taken_and_next
from lightrl.algorithms.dqn import DQN, LONG_RETURNS
from lightrl.algorithms.hooks import Run
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.functional import categorical_projection, weighted_mean
from lightrl.networks import PolicyInput
from lightrl.networks.normalizers import RunningMax
from lightrl.networks.values import QNetwork
from lightrl.optim.loss import Loss
from lightrl.rewards.scalers import RewardRMS
from lightrl.runtime import notes

_LONGEST_HORIZON = 1000  # steps, for a discount of 1
_SETTLING_UPDATES = 100  # at first the outermost atoms are as likely as any, and so are clipped


@has_settings
class C51(DQN):
    """Learns each action's distribution of returns, as the probabilities of evenly spaced atoms.

    Args:
        atoms: how many.
        v_min: the lowest, as a discounted return in the task's units, times `reward_scale`. None follows the
            rewards, and widens whenever a rollout shows that returns may reach further.
        v_max: the highest, likewise.
    """

    default_settings = LONG_RETURNS
    _without = ("huber",)

    def loss(self, batch: TensorDict) -> Loss:
        """The term `q`, a cross-entropy. Outputs `features`, the [B, L, atoms] `logits` and `target`, and `error`."""
        features, logits, next_logits = taken_and_next(self, batch)
        support, probs = self.policy.head.get_buffer("support"), next_logits.softmax(-1)
        returns = self.reward(batch).unsqueeze(-1) + batch["next", "discount"].unsqueeze(-1) * support
        target = categorical_projection(returns, probs, support)
        cross_entropy = -(target * logits.log_softmax(-1)).sum(-1)
        excess = (returns - returns.clamp(support[0], support[-1])).abs() / (support[-1] - support[0])
        self.record("clipped", (probs * excess).sum(-1), batch["weight"])
        kl = cross_entropy.detach() + torch.xlogy(target, target).sum(-1)
        return Loss({"q": cross_entropy}, {"features": features, "logits": logits, "target": target, "error": kl})

    atoms: int = setting(101, checks.whole, 2, keep_as="outputs_per_action")
    v_min: float | None = setting(None, checks.number, -math.inf, fixed=True)
    v_max: float | None = setting(None, checks.number, -math.inf, fixed=True)

    def _set_up(self) -> None:
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise UsageError(f"v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).")
        self._horizon = 1 / max(1 - self.gamma, 1 / _LONGEST_HORIZON)
        self.reward_rate = RunningMax() if self.v_min is None or self.v_max is None else None

    def make_q_network(self, spaces: Spaces) -> QNetwork:
        network = super().make_q_network(spaces)
        return QNetwork(network.trunk, ReturnsHead(network.head, self.outputs_per_action, self._atoms()))

    def _measure(self, rollout: TensorDict) -> None:
        self._widen(rollout, steps=1)
        super()._measure(rollout)

    def _steady_updates(self) -> int:
        return 0  # the atoms may move at each draw

    def _draw(self, samples: int, updates: int) -> Sequence[TensorDict]:
        drawn = super()._draw(samples, updates)
        if self._hindsight is not None or self._dataset is not None:  # their rewards are in no rollout
            self._widen(drawn[0], steps=self.sample_plan.n_step)
        if self.reward_rate is not None or self._range_is_raw:
            for head in self.policy.head, self.target_network.head:
                head.get_buffer("support").copy_(self._atoms())
        return drawn

    def _widen(self, batch: TensorDict, steps: int) -> None:
        """A return is taken to reach two deviations beyond what these rewards would sum to if they went on."""
        if self.reward_rate is not None:
            weight = batch["weight"] > 0
            reward = batch["next", "reward"].where(weight, 0.0)
            mean = weighted_mean(reward, weight)
            variance = weighted_mean((reward - mean).square(), weight)
            rate = mean.abs() / steps + (2 * variance / (steps * self._horizon)).sqrt()
            self.reward_rate.update(rate.maximum(reward.abs().max() / self._horizon))

    @property
    def _range_is_raw(self) -> bool:
        return isinstance(self.reward_pipeline.scaler, RewardRMS)

    def _atoms(self) -> Tensor:
        """In the units that are learned in."""
        unit = self.reward_pipeline.unit
        given_unit = unit if self._range_is_raw else 1.0
        low = (self.v_min if self.v_min is not None else min(self.v_max or 0.0, 0.0)) / given_unit
        high = (self.v_max if self.v_max is not None else max(self.v_min or 0.0, 0.0)) / given_unit
        if self.reward_rate is not None:
            reach = self._horizon * self.reward_scale * (self.reward_rate.unit / unit + (self._bonus or 0.0))
            low = low - reach if self.v_min is None else low
            high = high + reach if self.v_max is None else high
        return torch.linspace(0, 1, self.outputs_per_action, device=self.device) * (high - low) + low

    def inspect(self, features: Tensor, inputs: PolicyInput, action: Tensor) -> dict[str, Tensor]:
        return super().inspect(features, inputs, action) | self.policy.head.inspect(features)  # type: ignore[operator]

    def on_metrics(self, run: Run, row: dict[str, float]) -> None:
        is_given = self.v_min is not None or self.v_max is not None
        if is_given and self.clock.updates > _SETTLING_UPDATES and row.get("stats/clipped", 0) > 1 / 400:
            notes.warn("support", "Returns reach beyond the atoms, and are clipped. Leave v_min and v_max out.")
