"""Twin delayed DDPG: Fujimoto et al. (2018), https://arxiv.org/abs/1802.09477."""

from torch import Tensor

from lightrl.algorithms.ddpg import DDPG
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate
from lightrl.runtime import noise


@has_settings
class TD3(DDPG):
    """DDPG whose target takes the lower of two critics at a noisy action, and whose actor moves less often.

    Args:
        policy_delay: critic updates for each move of the actor and the target networks.
        target_noise: the deviation of the noise on the target's action, where 1 is half the action range.
        target_noise_clip: the limit on that noise.
    """

    critic_count = 2

    def next_action(self, next_features: Tensor) -> Tensor:
        action, limit = super().next_action(next_features), self.target_noise_clip
        smoothing = (self.now(self.target_noise) * noise.normal_like(action)).clamp(-limit, limit)
        return (action + smoothing).clamp(-1, 1)

    policy_delay: int = setting(2, checks.whole)
    target_noise: Rate = setting(0.2, check_rate)
    target_noise_clip: float = setting(0.5, checks.number)
