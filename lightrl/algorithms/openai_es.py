"""Evolution strategies as a gradient estimate: Salimans et al. (2017), https://arxiv.org/abs/1703.03864."""

from typing import Any

import numpy as np
import torch

from lightrl.algorithms.evolution import Evolution
from lightrl.aliases import StateDict
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Linear, Rate, check_rate
from lightrl.errors import UsageError
from lightrl.functional.statistics import centered_ranks


@has_settings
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

    lr: Rate = setting(Linear(0.1, 0.01), check_rate)
    sigma: Rate = setting(Linear(0.2, 0.05), check_rate)
    mirrored: bool = setting(True, checks.flag)
    rank_shaping: bool = setting(True, checks.flag)

    def _set_up(self) -> None:
        if not callable(self.sigma):
            checks.positive("sigma", self.sigma)
        if self.mirrored and self.population % 2:
            raise UsageError(f"Mirrored pairs need an even population, not {self.population}. Or set mirrored=False.")

    def begin_search(self, seed: int, saved: Any) -> None:
        self._point = self.mean.to("cpu", copy=True)
        self._adam = torch.optim.Adam([self._point])
        if saved is not None:
            self._adam.load_state_dict(saved)

    def search_state(self) -> StateDict:
        return self._adam.state_dict()
