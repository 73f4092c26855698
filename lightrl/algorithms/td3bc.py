"""TD3 with behaviour cloning: Fujimoto and Gu (2021), https://arxiv.org/abs/2106.06860."""

import math

from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.offline import NOTHING_TO_COLLECT, Offline
from lightrl.algorithms.td3 import TD3
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Linear
from lightrl.functional import weighted_mean
from lightrl.optim.loss import Loss


@has_settings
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

    value_weight: float = setting(2.5, checks.number)
    reward_scale: float | None = setting(None, checks.positive, fixed=True)
    reward_shift: float = setting(0.0, checks.number, -math.inf)

    def _set_up(self) -> None:
        self._transform_rewards()
