"""Statistics over seeds. Scores are [seeds] or [seeds, ...], and each result has the shape of one seed's score."""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy  # which loads `stats` on first use
from numpy.typing import ArrayLike

from lightrl.errors import UsageError

FEWEST_SEEDS = 3  # two that agree are too often luck
_ALPHA = 0.05
_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value and its 95 % interval, whose ends are NaN for a single seed."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(scores: ArrayLike, *, resamples: int | None = None) -> Estimate:
    """The mean of the middle half of the seeds' scores, with Yuen's (1974) t interval. That needs no `resamples`."""
    scores = np.sort(_checked(scores), axis=0)
    seeds, value = len(scores), scipy.stats.trim_mean(scores, 0.25, axis=0)
    if seeds == 1:
        return Estimate(value, value * np.nan, value * np.nan)
    cut = seeds // 4
    # Ties in the middle, as at a task's highest score, would hide that the other seeds differ.
    is_tied = scores[cut] == scores[-1 - cut]
    margin = np.where(is_tied, _margin(scores, 0), _margin(scores, cut))
    return Estimate(value, value - margin, value + margin)


def _margin(ordered: np.ndarray, cut: int) -> np.ndarray:
    """Half the width of the interval of a mean that leaves out `cut` scores at each end."""
    kept = len(ordered) - 2 * cut
    winsorized = ordered.clip(ordered[cut], ordered[-1 - cut])
    error = np.sqrt(len(ordered) * winsorized.var(0) / (kept * (kept - 1)))
    widening = 1 + cut / kept**2  # found by simulation: without it, 4, 5 or 8 normal scores are covered 93.5 %
    return scipy.stats.t.isf(_ALPHA / 2, kept - 1) * error * widening


def probability_of_improvement(scores: ArrayLike, others: ArrayLike, *, resamples: int | None = None) -> Estimate:
    """The chance that a run of the first setting scores above a run of the second. A tie counts a half.

    The two may differ in their numbers of seeds. The interval is Newcombe's (2006) score interval, with a continuity
    correction, so it keeps its width when every run of one beats every run of the other. It needs no `resamples`.
    """
    ours, theirs = _checked(scores), _checked(others)
    if ours.shape[1:] != theirs.shape[1:]:
        raise UsageError(f"Scores may differ only in their first axis, the seeds, got {ours.shape} and {theirs.shape}.")
    counts = len(ours), len(theirs)
    wins = scipy.stats.mannwhitneyu(ours, theirs, axis=0, method="asymptotic").statistic
    value = wins / (len(ours) * len(theirs))
    if min(counts) == 1:
        return Estimate(value, value * np.nan, value * np.nan)
    least = np.vectorize(_least_chance, otypes=[float])
    return Estimate(value, least(value, *counts)[()], 1 - least(1 - value, *counts))


@cache
def _least_chance(observed: float, seeds: int, other_seeds: int) -> float:
    pairs, mean_seeds = seeds * other_seeds, (seeds + other_seeds) / 2

    corrected, z = max(observed - 0.5 / pairs, 0), scipy.stats.norm.isf(_ALPHA / 2)

    def excess(chance: float) -> float:
        overlap = (1 - chance) / (2 - chance) + chance / (1 + chance)  # pairs that share a run are correlated
        variance = chance * (1 - chance) * (1 + (mean_seeds - 1) * overlap) / pairs
        return corrected - chance - z * math.sqrt(variance)

    return scipy.optimize.brentq(excess, 0, corrected) if corrected else 0.0


def difference_of_means(scores: Sequence[float], others: Sequence[float]) -> tuple[Estimate, float]:
    """With Welch's interval, and the one-sided p-value of its being above 0."""
    value = np.asarray(np.mean(scores) - np.mean(others))
    if min(len(scores), len(others)) > 1 and not (np.ptp(scores) or np.ptp(others)):
        return Estimate(value, value, value), float(value <= 0)
    with warnings.catch_warnings(action="ignore"):  # SciPy's, of a single seed and of scores that are all the same
        test = scipy.stats.ttest_ind(scores, others, equal_var=False)
        return Estimate(value, *test.confidence_interval()), scipy.stats.t.sf(test.statistic, test.df)


def iqm_over_tasks(scores: np.ndarray) -> Estimate:
    """Of all the [seeds, tasks] scores. The margin is Student's t times the deviation of a stratified bootstrap.

    Each task redraws one seed fewer than it has, since with few seeds a full bootstrap is too narrow.
    """
    (seeds, tasks), value = scores.shape, scipy.stats.trim_mean(scores, 0.25, axis=None)
    if seeds == 1 or not (variances := scores.var(0, ddof=1)).any():
        return Estimate(value, *[value * (np.nan if seeds == 1 else 1)] * 2)
    drawn = scores[np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, seeds - 1, tasks)), np.arange(tasks)]
    error = scipy.stats.trim_mean(drawn.reshape(_RESAMPLES, -1), 0.25, axis=1).std()
    freedom = (seeds - 1) * variances.sum() ** 2 / np.square(variances).sum()  # Welch and Satterthwaite's
    margin = scipy.stats.t.isf(_ALPHA / 2, freedom) * error
    return Estimate(value, value - margin, value + margin)


def improvement_over_tasks(scores: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> Estimate:
    """The mean of the tasks' chances. Their margins on each side add in squares (Zou and Donner 2008)."""
    values, lows, highs = np.transpose([probability_of_improvement(*pair) for pair in zip(scores, others, strict=True)])
    below, above = (np.linalg.norm(ends - values) / len(values) for ends in (lows, highs))
    return Estimate(values.mean(), values.mean() - below, values.mean() + above)


def verdicts(settings: Sequence[Sequence[float]], pairs: Sequence[tuple[int, int]], *, all_pairs: int = 1) -> list[str]:
    """For each pair, whether the first is "better" or "worse" than the second, or else why it is neither.

    If all the settings are equal, the chance that any is called better or worse is at most 5 %.

    Args:
        settings: the scores of each setting on one task.
        pairs: places in `settings`.
        all_pairs: how many pairs share that 5 %, if there are more than these settings make.
    """
    tested = [each for each in settings if len(each) >= FEWEST_SEEDS]
    level = _ALPHA / max(all_pairs, math.comb(len(tested), 2), 1)
    with warnings.catch_warnings(action="ignore"):  # SciPy's, of scores that are all the same
        # Among many settings whose runs either succeed or fail, one often has only successes and another none. So
        # they must also differ as a whole: in their ranks, or, as when one alone stands out, clearly in their means.
        any_differ = False
        if len(tested) > 1 and np.ptp(np.concatenate(tested)) > 0:
            any_differ = scipy.stats.kruskal(*tested).pvalue < _ALPHA or scipy.stats.f_oneway(*tested).pvalue < level
        return [_verdict(settings[first], settings[second], level if any_differ else 0) for first, second in pairs]


def _verdict(ours: Sequence[float], theirs: Sequence[float], level: float) -> str:
    if min(len(ours), len(theirs)) < FEWEST_SEEDS:
        return "too few seeds"
    means = scipy.stats.ttest_ind(ours, theirs, equal_var=False)
    # Welch's test alone is misled by a few seeds that happen to agree, beside many of which some failed.
    ranks = scipy.stats.ranksums(ours, theirs)
    if means.pvalue < level and ranks.pvalue < _ALPHA and (means.statistic > 0) == (ranks.statistic > 0):
        return "better" if means.statistic > 0 else "worse"
    return "not settled"


def _checked(scores: ArrayLike) -> np.ndarray:
    try:
        scores = np.asarray(scores, float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Scores must be numbers, with as many for each seed: {error}") from error
    if not (scores.ndim and len(scores) and np.isfinite(scores).all()):
        raise UsageError("Scores must be finite, and there must be at least one seed along their first axis.")
    return scores
