"""What `exploration` adds to a method that samples its own actions: a bonus for novelty, and correlated noise."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.config import serialization
from lightrl.errors import UsageError
from lightrl.exploration.novelty import Novelty
from lightrl.exploration.strategies import RND, CorrelatedNoise, as_strategy
from lightrl.networks.architecture import Architecture
from lightrl.networks.trunk import PolicyInput


class Additions(nn.Module):
    """The bonus joins a batch's rewards, and its predictor's loss the first optimiser's, so any method can have it."""

    def __init__(self, exploration: Any, method: str) -> None:
        super().__init__()
        strategy = as_strategy("exploration", exploration)
        if isinstance(strategy, serialization.Missing):
            strategy()
        self.rnd: Any = strategy if isinstance(strategy, RND) else None
        if self.rnd is not None:
            strategy = None if serialization.is_default(strategy, "acting") else strategy.acting
        if not isinstance(strategy, CorrelatedNoise | None):
            raise UsageError(
                f"{type(strategy).__name__} is for methods such as DQN. {method} takes RND, CorrelatedNoise, or "
                "RND(acting=CorrelatedNoise())."
            )
        self.noise = strategy

    def build(self, policy: Any, architecture: Architecture) -> None:
        if self.noise is not None:
            if not policy.spaces.actions.floats:
                raise UsageError(f"CorrelatedNoise needs continuous actions, and these are {policy.spaces.action}.")
            policy.noise_correlation = self.noise.correlation
        if self.rnd is not None:
            self.novelty = Novelty(policy.spaces, architecture)
            self.novelty.trunk.scaler = policy.trunk.scaler

    def with_novelty(self, rollout: TensorDict) -> TensorDict:
        """Novelty is scored once, on arrival."""
        novelty = self.novelty.score(rollout.select("weight", "next").to(next(self.parameters()).device))
        return rollout.copy().set(("next", "novelty"), novelty.to(rollout["weight"].device))

    def with_bonus(self, batch: TensorDict, scale: float, reward_moments: Any) -> TensorDict:
        """The bonus is sized to be `scale` once rewards have been normalised."""
        unit = 1.0 if reward_moments is None else reward_moments.unit
        return batch.copy().set(("next", "reward"), batch["next", "reward"] + scale * unit * batch["next", "novelty"])

    def loss(self, batch: TensorDict) -> Tensor:
        return self.novelty.error(PolicyInput.of(batch["next"]))
