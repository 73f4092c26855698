"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), https://arxiv.org/abs/1602.01783."""

from tensordict import TensorDict
from torch import Tensor

from lightrl.algorithms.on_policy import OnPolicy
from lightrl.functional import policy_gradient_loss


class A2C(OnPolicy):
    """One gradient step on each short rollout."""

    default_frames = 500_000
    default_num_envs = 16
    default_settings = {"lr": 1e-3, "activation": "tanh"}

    def policy_loss(self, batch: TensorDict, log_prob: Tensor) -> Tensor:
        return policy_gradient_loss(log_prob, batch["advantage"])
