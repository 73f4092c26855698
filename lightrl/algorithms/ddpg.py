"""Deep deterministic policy gradient: Lillicrap et al. (2016), https://arxiv.org/abs/1509.02971."""

from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.algorithms.q_actor_critic import QActorCritic
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.networks.trunk import Trunk
from lightrl.optim.loss import Loss
from lightrl.optim.targets import soft_update, target_copy
from lightrl.policies.heads import DeterministicPolicy


@has_settings
class DDPG(QActorCritic):
    """One critic, and a deterministic actor. It explores with Gaussian noise, not the paper's Ornstein-Uhlenbeck.

    Args:
        exploration_noise: the deviation of that noise, where 1 is half the action range.
    """

    critic_count = 1
    default_settings = {"lr": 1e-3}

    def next_value(self, next_features: Tensor) -> Tensor:
        return self.target_critics(next_features, self.next_action(next_features)).amin(0)

    def next_action(self, next_features: Tensor) -> Tensor:
        """The action that the target values."""
        return self.policy.squash(self.target_head(next_features))

    def actor_loss(self, batch: TensorDict, features: Tensor) -> Loss:
        action = self.policy.best(features)
        return Loss({"actor": -self.critics(features, action, first=1)[0]}, {"action": action})

    def update_targets(self, tau: float) -> None:
        super().update_targets(tau)
        soft_update(self.target_head, self.policy.head, tau)

    exploration_noise: Rate = setting(0.1, check_rate)

    def make_policy(self, spaces: Spaces, trunk: Trunk, head: nn.Module) -> DeterministicPolicy:
        return DeterministicPolicy(spaces, trunk, head)

    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        if not isinstance(self.policy, DeterministicPolicy):
            raise UsageError(f"{type(self).__name__}.make_policy must return a lightrl.policies.DeterministicPolicy.")
        self.target_head = target_copy(self.policy.head)

    def set_exploration(self) -> None:
        super().set_exploration()
        self.policy.noise.fill_(self.now(self.exploration_noise))
