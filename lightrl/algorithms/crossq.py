"""CrossQ: Bhatt et al. (2024), https://arxiv.org/abs/1902.05605."""

from itertools import pairwise

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.sac import SAC
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.functional import td_target
from lightrl.networks.batch_renorm import BatchRenorm
from lightrl.networks.layers import make_activation
from lightrl.networks.modes import eval_mode
from lightrl.optim.loss import Loss


@has_settings
class CrossQ(SAC):
    """SAC without target networks. Its critics normalise a step and the next as one batch, which keeps them stable.

    Args:
        policy_delay: critic updates for each move of the actor and the temperature.
    """

    capabilities = Capabilities(actions="bounded")
    default_settings = {"betas": (0.5, 0.999), "n_step": 3, "activation": "relu"}
    has_target_critics = False
    _without = ("tau",)

    def loss(self, batch: TensorDict) -> Loss:
        """The term `critic`, with the outputs of SAC's."""
        features, next_features = self.features(batch)
        with torch.no_grad(), eval_mode(self.policy.head):
            next_action, log_prob = self.policy.gaussian(next_features).sample_squashed()
        both = self.critics(torch.cat([features, next_features]), torch.cat([batch["action"], next_action]))
        q, next_q = both.chunk(2, 1)
        next_value = next_q.amin(0) - self.log_temperature.exp() * log_prob
        target = td_target(self.scale_rewards(batch["next", "reward"]), batch["next", "discount"], next_value)
        self.record("q", q.detach()[0], batch["weight"])
        outputs = {"features": features, "q": q, "target": target, "error": (q.detach() - target).abs().mean(0)}
        return Loss({"critic": (q - target).square().sum(0)}, outputs)

    def action_value(self, features: Tensor, action: Tensor) -> Tensor:
        with eval_mode(self.critics):
            return super().action_value(features, action)

    policy_delay: int = setting(3, checks.whole)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        network, widths = nn.Sequential(BatchRenorm(features)), (features, *self.hidden)
        for inputs, width in pairwise(widths):
            network.extend(
                [nn.Linear(inputs, width), make_activation(self.architecture.activation), BatchRenorm(width)]
            )
        return network.append(nn.Linear(widths[-1], outputs))

    def make_critic(self, features: int) -> nn.Module:
        return CrossQ.make_head(self, features, 1)
