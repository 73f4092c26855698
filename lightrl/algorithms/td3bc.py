"""TD3 with behaviour cloning: Fujimoto and Gu (2021), https://arxiv.org/abs/2106.06860."""

from typing import Unpack

from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.offline import NOTHING_TO_COLLECT, Offline
from lightrl.algorithms.settings import TD3BCSettings
from lightrl.algorithms.td3 import TD3
from lightrl.config import checks
from lightrl.config.schedules import Linear
from lightrl.functional import weighted_mean
from lightrl.optim.loss import Loss


class TD3BC(Offline, TD3):
    """TD3 on a data set. Its actor is also pulled towards the logged actions, where the critics can be trusted.

    Args:
        value_weight: of the critic's value, in units of its mean size, beside the squared error to the logged action.
            The paper calls it alpha.
        reward_scale: multiplies the rewards. None brings their root mean square to 1.
        reward_shift: is first added to each reward.
    """

    capabilities = Capabilities("bounded", NOTHING_TO_COLLECT, is_offline=True)
    default_settings = {"lr": Linear(1e-3, 0.0, after=0.3)}

    def actor_loss(self, batch: TensorDict, features: Tensor) -> Loss:
        """Terms `actor` and `cloning`. Outputs `action`."""
        loss = super().actor_loss(batch, features)
        size = weighted_mean(loss.terms["actor"].detach().abs(), batch["weight"])
        loss.terms["actor"] = self.value_weight / size.clamp(min=1e-8) * loss.terms["actor"]
        loss.terms["cloning"] = (loss.outputs["action"] - batch["action"]).square().mean(-1)
        return loss

    def __init__(
        self,
        *,
        value_weight: float = 2.5,
        reward_scale: float | None = None,
        reward_shift: float = 0.0,
        **settings: Unpack[TD3BCSettings],
    ) -> None:
        super().__init__(**settings)
        self.value_weight = checks.number("value_weight", value_weight)
        self._transform_rewards(reward_scale, reward_shift)
