"""How far a run has come. Budgets, schedules and intervals all count environment frames."""

import math
from dataclasses import dataclass


@dataclass
class Clock:
    budget: int = 1
    frames: int = 0
    updates: int = 0
    episodes: int = 0

    @property
    def progress(self) -> float:
        return min(self.frames / self.budget, 1.0)

    @property
    def spent(self) -> bool:
        return self.frames >= self.budget

    @staticmethod
    def next_multiple(every: int | None, since: int) -> float:
        """The frame count from which `crossed` is true."""
        return math.inf if every is None else (since // every + 1) * every

    def crossed(self, every: int | None, since: int) -> bool:
        """Whether a multiple of `every` frames has passed since the frame count `since`."""
        return self.frames >= self.next_multiple(every, since)
