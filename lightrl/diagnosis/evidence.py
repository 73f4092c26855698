"""What the rules read of a run: its statistics over spans of training, and whether its returns have risen."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lightrl.aliases import Plain
from lightrl.storage.metrics_file import Row

_FEWEST_EPISODES, _ENOUGH_EPISODES = 3, 30


class Finding(NamedTuple):
    sign: str
    evidence: str
    remedy: str


class Returns(NamedTuple):
    """Of some episodes."""

    mean: float
    deviation: float
    episodes: float

    @classmethod
    def pooled(cls, rows: Sequence[Row], kind: str) -> "Returns":
        """`kind` is "train" or "eval"."""
        parts = [(row[f"{kind}/return_mean"], row.get(f"{kind}/return_std", 0)) for row in rows]
        counts = [row.get(f"{kind}/episodes", 1) for row in rows]
        mean = statistics.fmean([each for each, _ in parts], counts)
        squares = [(each - mean) * (each - mean) + spread * spread for each, spread in parts]
        return cls(mean, math.sqrt(statistics.fmean(squares, counts)), sum(counts))

    def exceed(self, other: "Returns") -> bool:
        """By more than luck would, and by enough to matter."""
        error = math.hypot(self.deviation / math.sqrt(self.episodes), other.deviation / math.sqrt(other.episodes))
        return self.mean - other.mean > max(2 * error, 0.2 * other.deviation, 1e-6 * abs(other.mean))


def first_value(setting: object) -> float | None:
    """Of a stored number, or of a stored schedule that has a start."""
    value = setting.get("settings", {}).get("start") if isinstance(setting, dict) else setting
    return value if isinstance(value, int | float) else None


def statistic(row: Row, name: str) -> float | None:
    return value if math.isfinite(value := row.get(f"stats/{name}", math.nan)) else None


@dataclass
class Evidence:
    """Attributes:
    settings, engine: as config.json has them.
    vitals: what the run measured of its networks as it ended. Older runs, and killed ones, have none.
    """

    rows: Sequence[Row]
    settings: Plain
    engine: Plain
    vitals: Plain

    def between(self, start: float, end: float, column: str) -> list[Row]:
        """The rows that have this column, within those shares of the frames so far."""
        first, last = (share * self.rows[-1]["frames"] for share in (start, end))
        return [
            row for row in self.rows if column in row and first < row["frames"] <= last and math.isfinite(row[column])
        ]

    def median(self, name: str, start: float = 0.75, end: float = 1.0) -> float:
        """NaN, which passes no threshold, if the run does not log it."""
        return statistics.median(
            [row[f"stats/{name}"] for row in self.between(start, end, f"stats/{name}")] or [math.nan]
        )

    @cached_property
    def at_first(self) -> Returns | None:
        """The first episodes of training, which stand for random play."""
        rows, episodes = [], 0.0
        for row in self.between(0, 0.35, "train/return_mean"):
            rows.append(row)
            episodes += row.get("train/episodes", 1)
            if episodes >= _ENOUGH_EPISODES or (episodes >= _FEWEST_EPISODES and row["frames"] >= self._tenth):
                break
        is_untrained = self.engine.get("init_from") is None and not self.vitals.get("started_trained")
        return Returns.pooled(rows, "train") if episodes >= _FEWEST_EPISODES and is_untrained else None

    @property
    def _tenth(self) -> float:
        return self.rows[-1]["frames"] / 10

    @cached_property
    def at_last(self) -> Returns | None:
        rows = self.between(0.75, 1, "train/return_mean")
        return Returns.pooled(rows, "train") if rows else None

    @cached_property
    def evaluations(self) -> list[tuple[float, Returns]]:
        return [(row["frames"], Returns.pooled([row], "eval")) for row in self.between(0, 1, "eval/return_mean")]

    @property
    def is_contest(self) -> bool:
        """In self-play the returns of training cancel, and say nothing."""
        return any("eval/wins_less_losses" in row for row in self.rows)

    @property
    def is_far_enough(self) -> bool:
        """To be judged by its progress. An early stop is no failure to learn."""
        return len(self.rows) >= 3 and self.rows[-1]["frames"] >= (self.engine.get("frames") or 0) / 2
