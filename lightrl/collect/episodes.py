"""Finished episodes, and their summary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightrl.envs.batched import Step


class Episode(NamedTuple):
    total_reward: float  # raw and undiscounted
    length: int
    metrics: dict[str, Any]  # the task's own: numbers, or lists of numbers


class EpisodeCounter:
    def __init__(self, num_envs: int) -> None:
        self.total_reward = np.zeros(num_envs)
        self.length = np.zeros(num_envs, np.int64)

    def count(self, step: Step) -> dict[int, Episode]:
        """The episodes that this step ended, by row."""
        self.total_reward += step.reward if step.idle is None else step.reward * ~step.idle
        self.length += 1 if step.idle is None else ~step.idle
        return {row: self.finish(row, metrics) for row, metrics in step.metrics.items()}

    def finish(self, row: int, metrics: dict[str, Any]) -> Episode:
        episode = Episode(float(self.total_reward[row]), int(self.length[row]), metrics)
        self.total_reward[row] = self.length[row] = 0
        return episode


def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Plain numbers. A task metric is averaged over the episodes that report it; a list, entry by entry."""
    returns = np.array([episode.total_reward for episode in episodes])
    summary: dict[str, Any] = {
        "episodes": len(episodes),
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "length_mean": float(np.mean([episode.length for episode in episodes])),
    }
    for name in dict.fromkeys(name for episode in episodes for name in episode.metrics):
        values = [episode.metrics[name] for episode in episodes if name in episode.metrics]
        if any(isinstance(value, list) for value in values):
            rows = [value if isinstance(value, list) else [value] for value in values]
            mean: Any = [float(np.mean([r[i] for r in rows if i < len(r)])) for i in range(max(map(len, rows)))]
        else:
            mean = float(np.mean(values))
        summary[f"task_{name}" if name in summary else name] = mean
    return summary
