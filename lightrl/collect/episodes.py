"""Finished episodes, and their summary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightrl.aliases import Results
from lightrl.envs.step import Metrics, Step


class Episode(NamedTuple):
    total_reward: float  # raw and undiscounted
    length: int
    metrics: Metrics


class EpisodeCounter:
    def __init__(self, num_envs: int) -> None:
        self.total_reward = np.zeros(num_envs)
        self.length = np.zeros(num_envs, np.int64)

    def count(self, step: Step[np.ndarray]) -> dict[int, Episode]:
        """The episodes that this step ended, by row."""
        self.total_reward += step.reward if step.valid is None else np.where(step.valid, step.reward, 0)
        self.length += 1 if step.valid is None else step.valid
        for row in step.cut:
            self.finish(row, {})
        return {row: self.finish(row, metrics) for row, metrics in step.metrics.items()}

    def finish(self, row: int, metrics: Metrics) -> Episode:
        episode = Episode(float(self.total_reward[row]), int(self.length[row]), metrics)
        self.total_reward[row] = self.length[row] = 0
        return episode


class EpisodeSummary:
    """Means over episodes, in a space that does not grow with their number.

    A task's metric is averaged over the episodes that report it; a list, entry by entry.
    """

    def __init__(self) -> None:
        self.count = 0
        self._first_return = self._shifts = self._squares = self._lengths = 0.0  # the sums are about the first return
        self._metrics: dict[str, list[Any]] = {}  # whether it is a list, and each entry's sum and count

    def add(self, episode: Episode) -> None:
        self._first_return = self._first_return if self.count else episode.total_reward
        shift = episode.total_reward - self._first_return
        self.count += 1
        self._shifts += shift
        self._squares += shift * shift
        self._lengths += episode.length
        for name, value in episode.metrics.items():
            metric = self._metrics.setdefault(name, [False, [], []])
            metric[0] |= isinstance(value, list)
            _, sums, counts = metric
            for place, entry in enumerate(value if isinstance(value, list) else [value]):
                if place == len(sums):
                    sums.append(0.0)
                    counts.append(0)
                sums[place] += entry
                counts[place] += 1

    def results(self) -> Results:
        shift = self._shifts / self.count
        summary: Results = {
            "episodes": self.count,
            "return_mean": (self._first_return * self.count + self._shifts) / self.count,
            "return_std": max(self._squares / self.count - shift * shift, 0.0) ** 0.5,
            "length_mean": self._lengths / self.count,
        }
        for name, (is_list, sums, counts) in self._metrics.items():
            means = [total / count for total, count in zip(sums, counts, strict=True)]
            summary[f"task_{name}" if name in summary else name] = means if is_list else means[0]
        return summary


def summarize(episodes: Sequence[Episode]) -> Results:
    summary = EpisodeSummary()
    for episode in episodes:
        summary.add(episode)
    return summary.results()
