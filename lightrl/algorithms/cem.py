"""The cross-entropy method, with the added noise of Szita and Lorincz (2006)."""

import numpy as np
import torch

from lightrl.algorithms.evolution import Evolution
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Linear, Rate, check_rate
from lightrl.envs.spaces import Spaces


@has_settings
class CEM(Evolution):
    """Refits a diagonal Gaussian to the cheapest candidates of each generation.

    Args:
        sigma: the first deviation.
        elite_share: of the population that is kept.
        extra_variance: added when sampling, so that the search does not collapse early.
    """

    def ask(self) -> np.ndarray:
        deviation = np.sqrt(self.variance.numpy(force=True) + self.now(self.extra_variance))
        return self.mean.numpy(force=True) + deviation * self.noise(self.population)

    def tell(self, candidates: np.ndarray, costs: np.ndarray) -> np.ndarray:
        elites = candidates[np.argsort(costs, kind="stable")[: min(self.elites, np.isfinite(costs).sum())]]
        self.variance.copy_(torch.from_numpy(elites.var(0)))
        self.record("sigma", self.variance.sqrt())
        return elites.mean(0)

    sigma: float = setting(0.5, checks.positive, fixed=True)
    elite_share: float = setting(0.2, checks.fraction)
    extra_variance: Rate = setting(Linear(0.01, 0.001), check_rate)

    def _set_up(self) -> None:
        self.elites = max(int(self.elite_share * self.population), 1)

    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        self.register_buffer("variance", torch.full_like(self.mean, self.sigma**2))
