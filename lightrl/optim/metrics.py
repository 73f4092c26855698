"""Running means of logged values, kept cheap: tensors are set aside, and summed many at a time."""

from collections import defaultdict

import torch
from torch import Tensor

_PILE = 128


class MetricAccumulator:
    def __init__(self) -> None:
        self._piles: dict[str, list[tuple[Tensor, Tensor | None]]] = defaultdict(list)
        self._totals: dict[str, list[tuple[Tensor | float, Tensor | int]]] = defaultdict(list)

    def add(self, name: str, values: Tensor | float, weight: Tensor | None = None) -> None:
        pile = self._piles[name]
        if not isinstance(values, Tensor):
            self._totals[name].append((float(values), 1))
            return
        pile.append((values.detach(), weight))
        if len(pile) == _PILE:
            self._sum_pile(name)

    def add_total(self, name: str, total: float, count: int) -> None:
        self._piles.setdefault(name, [])
        self._totals[name].append((total, count))

    def take(self) -> dict[str, tuple[float, int]]:
        """The sum and the count of each name's values since the last call. Steps of weight 0 are left out."""
        sums = {}
        for name in self._piles:
            self._sum_pile(name)
            parts = self._totals.pop(name, [])
            if count := int(sum(counted for _, counted in parts)):
                sums[name] = float(sum(total for total, _ in parts)), count
        return sums

    def _sum_pile(self, name: str) -> None:
        pile = self._piles[name]
        if weights := [weight.flatten() for _, weight in pile if weight is not None]:
            counted = torch.cat(weights) > 0
            values = torch.cat([values.flatten() for values, weight in pile if weight is not None])
            self._totals[name].append(((values * counted).sum(), counted.sum()))
        if unweighted := [values.flatten() for values, weight in pile if weight is None]:
            values = torch.cat(unweighted)
            self._totals[name].append((values.sum(), len(values)))
        pile.clear()
