"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), https://arxiv.org/abs/1602.01783."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.on_policy import OnPolicy
from lightrl.config.schedules import Rate
from lightrl.functional import policy_gradient_loss


class A2C(OnPolicy):
    """One gradient step on each short rollout. Its settings are those of `OnPolicy` and `Agent`."""

    default_frames = 500_000
    default_num_envs = 16

    def __init__(self, *, lr: Rate = 1e-3, rollout_steps: int = 16, activation: str = "tanh", **settings: Any) -> None:
        super().__init__(lr=lr, rollout_steps=rollout_steps, activation=activation, **settings)

    def policy_loss(self, batch: TensorDict, log_prob: Tensor) -> Tensor:
        return policy_gradient_loss(log_prob, batch["advantage"])
