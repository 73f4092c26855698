"""Truncated quantile critics: Kuznetsov et al. (2020), https://arxiv.org/abs/2005.04269."""

import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.sac import SAC
from lightrl.collect.source import Setup
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.functional import quantile_loss
from lightrl.networks import PolicyInput
from lightrl.networks.memory import require_pairs_fit
from lightrl.optim.loss import Loss


@has_settings
class TQC(SAC):
    """SAC whose critics learn quantiles of the return. Dropping the highest, not a minimum, curbs overestimation.

    Args:
        quantiles: of each critic.
        dropped_quantiles: for each critic, how many of the highest in the pool of all are left out of the target.
    """

    capabilities = Capabilities(actions="bounded")
    default_settings = {"n_step": 3, "tau": 0.005, "activation": "relu"}

    def loss(self, batch: TensorDict) -> Loss:
        """The term `critic`. Outputs `features`, `quantiles` ([critics, B, L, quantiles]), `target` and `error`."""
        features, next_features = self.features(batch)
        with torch.no_grad():
            action, log_prob = self.policy.gaussian(next_features).sample_squashed()
            pool = self.target_critics(next_features, action).movedim(0, -2).flatten(-2).sort().values
            kept = pool[..., : self.critic_count * (self.outputs_per_critic - self.dropped_quantiles)]
            soft = kept - (self.log_temperature.exp() * log_prob).unsqueeze(-1)
            reward = self.scale_rewards(batch["next", "reward"])
            target = reward.unsqueeze(-1) + batch["next", "discount"].unsqueeze(-1) * soft
        quantiles = self.critics(features, batch["action"])
        loss = quantile_loss(quantiles, target).mean((0, -1))
        self.record("q", quantiles.detach().mean((0, -1)), batch["weight"])
        outputs = {"features": features, "quantiles": quantiles, "target": target, "error": loss.detach()}
        return Loss({"critic": loss}, outputs)

    def action_value(self, features: Tensor, action: Tensor) -> Tensor:
        return self.critics(features, action).mean((0, -1))

    quantiles: int = setting(25, checks.whole, 2, keep_as="outputs_per_critic")
    dropped_quantiles: int = setting(2, checks.whole, 0)

    def _set_up(self) -> None:
        checks.whole("dropped_quantiles", self.dropped_quantiles, 0, self.outputs_per_critic - 1)

    def begin_run(self, setup: Setup) -> list[str]:
        require_pairs_fit(self.batch_size * (self.critic_count * self.outputs_per_critic) ** 2, setup.learner_device)
        return super().begin_run(setup)

    def inspect(self, features: Tensor, inputs: PolicyInput, action: Tensor) -> dict[str, Tensor]:
        return {"value": self.action_value(self.with_privileged(features, inputs), action)}
