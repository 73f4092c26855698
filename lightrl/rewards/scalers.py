"""What `normalize_rewards` divides by. Each scaler has `track`, a `unit`, and `rescale`, which divides by that."""

import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.functional.returns import running_returns
from lightrl.networks.normalizers import EPSILON, RunningMoments


class ReturnDeviation(RunningMoments):
    """The deviation of the running discounted return. Rescaled rewards are clipped too.

    Attributes:
        returns: each environment's so far. They are no buffer, since learners and A3C's workers each have their own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.returns = torch.zeros(0)

    @property
    def unit(self) -> Tensor:
        return (self.var + EPSILON).sqrt()

    def track(self, rollout: TensorDict, reward: Tensor, gamma: float) -> None:
        counted, rows = rollout["weight"] > 0, rollout["collector", "traj_ids"][:, 0]
        if len(self.returns) < len(rows):  # outside a run, nothing has said how many there are
            self.returns = torch.zeros(len(rows))
        self.returns = self.returns.to(reward.device)
        returns = running_returns(reward, rollout["is_init"], counted, self.returns[rows], gamma=gamma)
        self.returns[rows] = returns[:, -1]
        self.update(returns.flatten(), counted.flatten())


class RewardRMS(RunningMoments):
    """The root mean square of the rewards that are not 0, so that ±1 stays ±1."""

    @property
    def unit(self) -> Tensor:
        return self.var.addcmul(self.mean, self.mean).sqrt()

    def track(self, rollout: TensorDict, reward: Tensor, gamma: float) -> None:
        self.add(reward, rollout["weight"] > 0)

    def add(self, reward: Tensor, counted: Tensor) -> None:
        self.update(reward.flatten(), (counted & (reward != 0)).flatten())

    def rescale(self, x: Tensor) -> Tensor:
        return x / self.unit
