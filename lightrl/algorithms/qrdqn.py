"""Quantile regression DQN: Dabney et al. (2018), https://arxiv.org/abs/1710.10044."""

from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.distributional import ReturnsHead, taken_and_next
from lightrl.algorithms.dqn import DQN, LONG_RETURNS
from lightrl.collect.source import Setup
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.envs.spaces import Spaces
from lightrl.functional import quantile_loss
from lightrl.networks import PolicyInput
from lightrl.networks.memory import require_pairs_fit
from lightrl.networks.values import QNetwork
from lightrl.optim.loss import Loss


@has_settings
class QRDQN(DQN):
    """Learns each action's distribution of returns, as evenly spaced quantiles.

    Args:
        quantiles: how many.
        huber: the error within which the loss is quadratic. The paper's 1 blurs returns that are closer than that;
            None gives exact quantiles.
    """

    default_settings = LONG_RETURNS | {"huber": None}

    def loss(self, batch: TensorDict) -> Loss:
        """The term `q`. Outputs `features`, the [B, L, quantiles] `quantiles` and `target`, and `error`."""
        features, quantiles, next_quantiles = taken_and_next(self, batch)
        target = self.reward(batch).unsqueeze(-1) + batch["next", "discount"].unsqueeze(-1) * next_quantiles
        loss = quantile_loss(quantiles, target, delta=self.huber).sum(-1)
        return Loss(
            {"q": loss}, {"features": features, "quantiles": quantiles, "target": target, "error": loss.detach()}
        )

    quantiles: int = setting(32, checks.whole, 2, keep_as="outputs_per_action")

    def make_q_network(self, spaces: Spaces) -> QNetwork:
        network, size = super().make_q_network(spaces), self.outputs_per_action
        return QNetwork(network.trunk, ReturnsHead(network.head, size, None))

    def begin_run(self, setup: Setup) -> list[str]:
        require_pairs_fit(self.batch_size * self.outputs_per_action**2, setup.learner_device)
        return super().begin_run(setup)

    def inspect(self, features: Tensor, inputs: PolicyInput, action: Tensor) -> dict[str, Tensor]:
        return super().inspect(features, inputs, action) | self.policy.head.inspect(features)  # type: ignore[operator]
