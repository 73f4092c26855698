"""The one way from a rollout's rewards to a loss, for every method that plays."""

from collections.abc import Callable
from typing import Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.errors import UsageError
from lightrl.rewards.novelty import Novelty
from lightrl.rewards.scalers import ReturnDeviation, RewardRMS

REWARD, NOVELTY = ("next", "reward"), ("next", "novelty")


class RewardPipeline(nn.Module):
    """Its stages are `take_in` for each new rollout, `finish` for each batch to learn from, and `rescale` in the loss.

    Replay lies between the first two, so it keeps the task's own rewards.

    Attributes:
        scaler: what rewards are divided by, if anything.
        clip: what is done to each reward first, if anything.
        novelty: RND's networks, for a method that has a use for `next.novelty`.
    """

    def __init__(self, normalize_rewards: bool | Literal["rms"]) -> None:
        super().__init__()
        if normalize_rewards not in ("rms", True, False):
            raise UsageError(f"normalize_rewards must be 'rms', True or False, got {normalize_rewards!r}.")
        self.scaler: ReturnDeviation | RewardRMS | None = None
        if normalize_rewards:
            self.scaler = RewardRMS() if normalize_rewards == "rms" else ReturnDeviation()
        self.clip: Callable[[Tensor], Tensor] | None = None
        self.novelty: Novelty | None = None

    @property
    def unit(self) -> Tensor | float:
        """What `rescale` divides by."""
        return 1.0 if self.scaler is None else self.scaler.unit

    def begin_run(self, rows: int) -> None:
        """`rows` counts the environments, or in a team the agents of all games."""
        if isinstance(self.scaler, ReturnDeviation):
            self.scaler.returns = torch.zeros(rows)

    def take_in(self, rollout: TensorDict, gamma: float) -> TensorDict:
        """Measures its rewards, and scores its novelty. That is done once, on arrival, and never refreshed."""
        self.track(rollout, gamma)
        return self.scored(rollout)

    def track(self, rollout: TensorDict, gamma: float) -> None:
        if self.scaler is not None:
            self.scaler.track(rollout, self._clipped(rollout[REWARD]), gamma)

    def scored(self, rollout: TensorDict) -> TensorDict:
        return rollout if self.novelty is None else rollout.copy().set(NOVELTY, self.novelty.score(rollout))

    def finish(self, batch: TensorDict, bonus: float | None) -> TensorDict:
        """Clips its rewards, and then adds its novelty, sized to have the weight `bonus` after `rescale`."""
        if self.clip is None and bonus is None:
            return batch
        reward = self._clipped(batch[REWARD])
        if bonus is not None:
            reward = reward + bonus * self.unit * batch[NOVELTY]
        return batch.copy().set(REWARD, reward)

    def rescale(self, reward: Tensor) -> Tensor:
        return reward if self.scaler is None else self.scaler.rescale(reward)

    def _clipped(self, reward: Tensor) -> Tensor:
        return reward if self.clip is None else self.clip(reward)


def predictors_in(module: nn.Module) -> list[nn.Parameter]:
    """The parameters of RND's predictors, which have an optimiser of their own. A team has one for each group."""
    found = (each for each in module.modules() if isinstance(each, Novelty))
    return [parameter for each in found for parameter in each.predictor.parameters()]


def returns_in(module: nn.Module) -> dict[str, Tensor]:
    """The running returns of the episodes under way, by the names of their scalers."""
    return {name: each.returns for name, each in module.named_modules() if isinstance(each, ReturnDeviation)}
