"""Gathering numbers between rows, and metrics.csv."""

import csv
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightrl import storage
from lightrl.collect.episodes import Episode, summarize

RECENT_EPISODES = 100


class Tally:
    """What has happened since the last row."""

    def __init__(self) -> None:
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._episodes: list[Episode] = []
        self._sums: dict[str, tuple[float, int]] = {}

    @property
    def recent_return(self) -> float | None:
        return sum(self.recent_returns) / len(self.recent_returns) if self.recent_returns else None

    def add_episodes(self, episodes: list[Episode]) -> None:
        self._episodes += episodes
        self.recent_returns.extend(episode.total_reward for episode in episodes)

    def add_records(self, records: Mapping[str, tuple[float, int]]) -> None:
        for name, (total, count) in records.items():
            before = self._sums.get(name, (0.0, 0))
            self._sums[name] = (before[0] + total, before[1] + count)

    def take(self) -> dict[str, float]:
        """Means over the interval. No episode, no return: a gap is never padded."""
        row = columns("train", summarize(self._episodes)) if self._episodes else {}
        row |= {column_name(name): total / count for name, (total, count) in self._sums.items()}
        self._episodes, self._sums = [], {}
        return row

    def state_dict(self) -> dict[str, Any]:
        episodes = [list(episode) for episode in self._episodes]
        return {"recent_returns": list(self.recent_returns), "episodes": episodes, "sums": dict(self._sums)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent_returns.extend(state["recent_returns"])
        self._episodes, self._sums = [Episode(*episode) for episode in state["episodes"]], dict(state["sums"])


def column_name(name: str) -> str:
    """Every column but the clock's starts with a group, so a user's name is never read as a spreadsheet formula."""
    return name if "/" in name and name[0].isalpha() else f"stats/{name}"


def columns(group: str, results: Mapping[str, Any]) -> dict[str, float]:
    """A list becomes columns numbered from 1."""
    row: dict[str, float] = {}
    for name, value in results.items():
        if isinstance(value, list):
            row |= {f"{group}/{name}_{number}": entry for number, entry in enumerate(value, 1)}
        else:
            row[f"{group}/{name}"] = value
    return row


def read_rows(path: Path) -> list[dict[str, float]]:
    """Without the empty cells, or a last line that a crash cut short."""
    if not path.is_file():
        return []
    lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    rows = csv.DictReader(line for line in lines if line.endswith("\n"))
    return [{name: int(cell) if cell.isdigit() else float(cell) for name, cell in row.items() if cell} for row in rows]


class MetricsFile:
    """Appends rows, and rewrites the file when one brings a new column."""

    def __init__(self, path: Path, up_to_frames: int) -> None:
        """Rows past `up_to_frames` are from work that the checkpoint being resumed does not hold, and are dropped."""
        self.path = path
        self._columns = {"frames": None}
        self.earlier_rows = [row for row in read_rows(path) if row["frames"] <= up_to_frames]
        self._rewrite(self.earlier_rows)

    def append(self, row: dict[str, float]) -> None:
        if row.keys() - self._columns.keys():
            self._rewrite([*read_rows(self.path), row])
            return
        with storage.writing(self.path), self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def amend(self, frames: int, cells: dict[str, float]) -> None:
        """Adds results that came late to the row of these frames."""
        self._rewrite([row | cells if row["frames"] == frames else row for row in read_rows(self.path)])

    def _rewrite(self, rows: list[dict[str, float]]) -> None:
        self._columns |= dict.fromkeys(name for row in rows for name in row)
        with storage.replacing(self.path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
