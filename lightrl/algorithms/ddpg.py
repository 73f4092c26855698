"""Deep deterministic policy gradient: Lillicrap et al. (2016), https://arxiv.org/abs/1509.02971."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.base import Loss
from lightrl.algorithms.off_policy import soft_update, target_copy
from lightrl.algorithms.q_actor_critic import QActorCritic
from lightrl.config.schedules import Rate, check_rate
from lightrl.envs.spaces import Spaces
from lightrl.policies.heads import DeterministicPolicy


class DDPG(QActorCritic):
    """One critic, and a deterministic actor. It explores with Gaussian noise, not the paper's Ornstein-Uhlenbeck.

    Args:
        exploration_noise: the deviation of that noise, where 1 is half the action range.
        **settings: those of `QActorCritic`, `OffPolicy` and `Agent`.
    """

    policy: DeterministicPolicy
    critic_count = 1

    def __init__(self, *, lr: Rate = 1e-3, exploration_noise: Rate = 0.1, **settings: Any) -> None:
        super().__init__(lr=lr, **settings)
        self.exploration_noise = check_rate("exploration_noise", exploration_noise)

    def make_policy(self, spaces: Spaces) -> DeterministicPolicy:
        return DeterministicPolicy(spaces, self.architecture)

    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        self.target_head = target_copy(self.policy.head)

    def next_value(self, next_features: Tensor) -> Tensor:
        return self.target_critics(next_features, self.next_action(next_features)).amin(0)

    def next_action(self, next_features: Tensor) -> Tensor:
        return self.target_head(next_features).tanh()

    def actor_loss(self, batch: TensorDict, features: Tensor) -> Loss:
        action = self.policy.best(features)
        return Loss({"actor": -self.critics(features, action, first=1)[0]}, {"action": action})

    def update_targets(self, tau: float) -> None:
        super().update_targets(tau)
        soft_update(self.target_head, self.policy.head, tau)

    def set_exploration(self) -> None:
        super().set_exploration()
        self.policy.noise.fill_(self.now(self.exploration_noise))
