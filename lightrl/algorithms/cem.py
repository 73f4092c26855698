"""The cross-entropy method, with the added noise of Szita and Lorincz (2006)."""

from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from lightrl.algorithms.evolution import Evolution
from lightrl.algorithms.settings import EvolutionSettings
from lightrl.config import checks
from lightrl.config.schedules import Linear, Rate, check_rate
from lightrl.envs.spaces import Spaces


class CEM(Evolution):
    """Refits a diagonal Gaussian to the cheapest candidates of each generation.

    Args:
        sigma: the first deviation.
        elite_share: of the population that is kept.
        extra_variance: added when sampling, so that the search does not collapse early.
    """

    variance: Tensor
    _fixed_at_start = {"sigma"}

    def ask(self) -> np.ndarray:
        deviation = np.sqrt(self.variance.numpy(force=True) + self.now(self.extra_variance))
        return self.mean.numpy(force=True) + deviation * self.noise(self.population)

    def tell(self, candidates: np.ndarray, costs: np.ndarray) -> np.ndarray:
        elites = candidates[np.argsort(costs, kind="stable")[: min(self.elites, np.isfinite(costs).sum())]]
        self.variance.copy_(torch.from_numpy(elites.var(0)))
        self.record("sigma", self.variance.sqrt())
        return elites.mean(0)

    def __init__(
        self,
        *,
        sigma: float = 0.5,
        elite_share: float = 0.2,
        extra_variance: Rate = Linear(0.01, 0.001),  # noqa: B008 (it is never changed)
        **settings: Unpack[EvolutionSettings],
    ) -> None:
        super().__init__(**settings)
        self.sigma = checks.positive("sigma", sigma)
        self.elites = max(int(checks.fraction("elite_share", elite_share) * self.population), 1)
        self.extra_variance = check_rate("extra_variance", extra_variance)

    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        self.register_buffer("variance", torch.full_like(self.mean, self.sigma**2))
