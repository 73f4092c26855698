"""Statistics over seeds, as Agarwal et al. (2021) advise: https://arxiv.org/abs/2108.13264."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads `stats` on first use

FEWEST_SEEDS = 5  # below it a bootstrap interval is far narrower than it claims


class Estimate(NamedTuple):
    """A value and its 95 % percentile-bootstrap interval, whose ends are NaN for a single seed."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: Sequence[float] | np.ndarray, *, resamples: int = 5000) -> Estimate:
    """The mean of the middle half of [seeds] or [seeds, ...] scores."""
    scores = np.asarray(scores, float)
    return _estimate(lambda some, axis: scipy.stats.trim_mean(some, 0.25, axis=axis), [scores], resamples)


def probability_of_improvement(
    scores: Sequence[float] | np.ndarray, others: Sequence[float] | np.ndarray, *, resamples: int = 5000
) -> Estimate:
    """The chance that a run of the first setting scores above a run of the second. A tie counts a half."""

    def wins(ours: np.ndarray, theirs: np.ndarray, axis: int) -> Any:
        return (np.sign(ours[..., :, None] - theirs[..., None, :]).mean((-2, -1)) + 1) / 2

    return _estimate(wins, [np.asarray(scores, float), np.asarray(others, float)], resamples)


def _estimate(statistic: Any, samples: list[np.ndarray], resamples: int) -> Estimate:
    if not all(len(each) and np.isfinite(each).all() for each in samples):
        raise ValueError("Scores must be finite, and there must be at least one.")
    value = statistic(*samples, axis=0)
    if min(map(len, samples)) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    options = {"n_resamples": resamples, "batch": 1000, "method": "percentile", "rng": 0}
    return Estimate(value, *scipy.stats.bootstrap(samples, statistic, vectorized=True, **options).confidence_interval)
