"""CMA-ES (Hansen 2016, https://arxiv.org/abs/1604.00772), by the `cmaes` package."""

from typing import Any

import cmaes
import numpy as np
import torch

from lightrl.algorithms.evolution import Evolution
from lightrl.aliases import StateDict
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.envs.spaces import Spaces

_LARGEST_FULL = 200  # beyond it the package's sampling, which is cubic, outlasts the episodes


@has_settings
class CMAES(Evolution):
    """Adapts a Gaussian's step size and covariance. On a function it stops when the package finds it has converged.

    Args:
        population: None is the package's own 4 + 3 ln n.
        sigma: the first deviation.
        diagonal: adapt only each weight's own variance (Ros and Hansen 2008). None does so above 200 weights.
    """

    def ask(self) -> np.ndarray:
        return np.array([self.search.ask() for _ in range(self.search.population_size)])

    def tell(self, candidates: np.ndarray, costs: np.ndarray) -> np.ndarray:
        self.search.tell(list(zip(candidates, costs.tolist(), strict=True)))
        self.record("sigma", self.search._sigma)
        if self.start is not None and self.search.should_stop():  # equal returns, as on a solved task, are no reason to
            self.trainer.should_stop = True
        return self.search.mean

    population: int | None = setting(None, checks.whole, 4, fixed=True, keep_as="_size")  # type: ignore[assignment]
    sigma: float = setting(0.5, checks.positive, fixed=True)
    diagonal: bool | None = setting(None, checks.flag, fixed=True)

    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        self.population = self._size or 4 + int(3 * np.log(len(self.mean)))

    def begin_search(self, seed: int, saved: Any) -> None:
        size = len(self.mean)
        diagonal = size > 1 and (size > _LARGEST_FULL if self.diagonal is None else self.diagonal)
        checks.fits_in_memory("A full covariance", 0 if diagonal else 64 * size**2, "Set diagonal=True.")
        kind: Any = cmaes.SepCMA if diagonal else cmaes.CMA
        self.search = kind(
            self.mean.numpy(force=True).copy(), self.sigma, seed=seed % 2**32, population_size=self.population
        )
        if saved is not None:
            vars(self.search).update(
                {name: value.numpy() if torch.is_tensor(value) else value for name, value in saved["values"].items()}
            )
            self.search._rng.set_state(saved["rng"])

    def search_state(self) -> StateDict:
        """The package's own pickle leaves out the generator, and would tie a checkpoint to its classes."""
        values = {
            name: torch.tensor(value) if isinstance(value, np.ndarray) else getattr(value, "item", lambda v=value: v)()
            for name, value in vars(self.search).items()
            if name != "_rng"
        }
        kind, key, *rest = self.search._rng.get_state()
        return {"values": values, "rng": (kind, key.tolist(), *rest)}
