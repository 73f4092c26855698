"""Evolution strategies as a gradient estimate: Salimans et al. (2017), https://arxiv.org/abs/1703.03864."""

from typing import Any, Unpack

import numpy as np
import torch

from lightrl.algorithms.evolution import Evolution
from lightrl.algorithms.settings import EvolutionSettings
from lightrl.aliases import StateDict
from lightrl.config import checks
from lightrl.config.schedules import Linear, Rate, check_rate
from lightrl.errors import UsageError
from lightrl.functional.statistics import centered_ranks


class OpenAIES(Evolution):
    """Adam descends the gradient of the cost, as smoothed by Gaussian noise on the weights.

    Args:
        lr: Adam's rate.
        sigma: the noise's deviation.
        mirrored: try each draw with both signs.
        rank_shaping: weigh candidates by their rank, not by their cost.
    """

    def ask(self) -> np.ndarray:
        noise = self.noise(self.population // 2 if self.mirrored else self.population)
        self._noise = np.concatenate([noise, -noise]) if self.mirrored else noise
        self._sigma = max(self.now(self.sigma), 1e-12)
        return self._point.numpy() + self._sigma * self._noise

    def tell(self, candidates: np.ndarray, costs: np.ndarray) -> np.ndarray:
        self._point.grad = torch.from_numpy(self.gradient(self._noise, self._sigma, costs))
        self._adam.param_groups[0]["lr"] = self.now(self.lr)
        self._adam.step()
        return self._point.numpy()

    def gradient(self, noise: np.ndarray, sigma: float, costs: np.ndarray) -> np.ndarray:
        worst = costs[np.isfinite(costs)].max()
        shaped = centered_ranks(torch.tensor(costs)).numpy() if self.rank_shaping else np.minimum(costs, worst)
        return (shaped - shaped.mean()) / (shaped.std() + 1e-12) @ noise / (len(costs) * sigma)

    def __init__(
        self,
        *,
        lr: Rate = Linear(0.1, 0.01),  # noqa: B008 (it is never changed)
        sigma: Rate = Linear(0.2, 0.05),  # noqa: B008
        mirrored: bool = True,
        rank_shaping: bool = True,
        **settings: Unpack[EvolutionSettings],
    ) -> None:
        super().__init__(**settings)
        self.lr = check_rate("lr", lr)
        self.sigma = check_rate("sigma", sigma) if callable(sigma) else checks.positive("sigma", sigma)
        self.mirrored, self.rank_shaping = checks.flag("mirrored", mirrored), checks.flag("rank_shaping", rank_shaping)
        if self.mirrored and self.population % 2:
            raise UsageError(f"Mirrored pairs need an even population, not {self.population}. Or set mirrored=False.")

    def begin_search(self, seed: int, saved: Any) -> None:
        self._point = self.mean.to("cpu", copy=True)
        self._adam = torch.optim.Adam([self._point])
        if saved is not None:
            self._adam.load_state_dict(saved)

    def search_state(self) -> StateDict:
        return self._adam.state_dict()
