"""Long episodes of a fixed length keep environments in step, so that a rollout sees only one phase of the task."""

import math

import numpy as np

from lightrl.envs.step import Step

LONG_EPISODE = 500  # steps


class Stagger:
    """If a row's first episode is long and runs to its time limit, its second is cut at the row's share of that length.

    Args:
        shares: for each row, from 0 to 1. A row with 0 is never cut.
        longest_left_alone: in steps.
    """

    def __init__(self, shares: np.ndarray, longest_left_alone: int) -> None:
        self._shares = {row: share for row, share in enumerate(shares.tolist()) if share}  # until the first end
        self._longest_left_alone = longest_left_alone
        self._cut_at: dict[int, int] = {}
        self._steps = 0

    def apply(self, step: Step[np.ndarray]) -> Step[np.ndarray]:
        """Takes each step in turn, before any row is restarted."""
        self._steps += 1
        for row in step.metrics:
            self._cut_at.pop(row, None)
            share = self._shares.pop(row, None)
            if share and not step.terminated[row] and self._steps > self._longest_left_alone:
                self._cut_at[row] = self._steps + math.ceil(share * self._steps)
        cut = [row for row, due in self._cut_at.items() if due == self._steps]
        if not cut:
            return step
        for row in cut:
            del self._cut_at[row]
        step.truncated[cut] = True
        return step._replace(cut=cut)
