"""Gathering numbers between rows, and handing each row to the files, the loggers and the console."""

import copy
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack

import torch

from lightrl.aliases import Results, StateDict
from lightrl.collect.episodes import Episode, EpisodeSummary
from lightrl.collect.source import Totals, add_totals
from lightrl.config import serialization
from lightrl.diagnosis.alarms import Alarms
from lightrl.engine.plan import RunPlan
from lightrl.engine.run import Events
from lightrl.runtime.stopwatch import Stopwatch, shares
from lightrl.storage.metrics_file import MetricsFile, Row

RECENT_EPISODES = 100
SHARES = "share_of_seconds"


class MetricsLog:
    def __init__(self, plan: RunPlan, events: Events) -> None:
        self._plan, self._events, self._console = plan, events, events.console
        self._algorithm, self._clock = events.run.algorithm, events.run.clock
        self.logged_at = 0
        self.stopwatch = Stopwatch()
        self.restarts = 0  # of all learners' workers
        self._recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._episodes = EpisodeSummary()
        self._sums: Totals = {}
        self._published: set[str] = set()
        self._file: MetricsFile | None = None
        self._alarms = Alarms(serialization.encode(self._algorithm.settings))

    @property
    def recent_return(self) -> float | None:
        return sum(self._recent_returns) / len(self._recent_returns) if self._recent_returns else None

    def start(self, stack: ExitStack) -> None:
        if not self._plan.rank:
            self._file = MetricsFile(self._events.run.folder, self._clock.frames, self._events.run.say)
            stack.callback(self._file.close)
            for row in self._file.earlier_rows:
                self._alarms.raised_by(row)
        self._console.start_progress(self._clock, self._file.earlier_rows if self._file else [])
        self._spent = self.stopwatch.read()
        self._row_started, self._rate_from = time.perf_counter(), self._clock.frames

    def add(self, episodes: list[Episode], records: Mapping[str, tuple[float, int]]) -> None:
        for episode in episodes:
            self._episodes.add(episode)
            self._recent_returns.append(episode.total_reward)
        add_totals(self._sums, records)

    def due_at(self) -> float:
        return self._clock.next_multiple(self._plan.log_every, self.logged_at)

    def is_due(self) -> bool:
        return self._clock.frames >= self.due_at()

    def write_row(self, seconds: float, evaluation: Results | None) -> None:
        """Means over the interval. No episode, no return: a gap is never padded."""
        algorithm, clock, now = self._algorithm, self._clock, time.perf_counter()
        if clock.frames == self.logged_at:
            if evaluation is not None:
                self.add_evaluation(clock.frames, evaluation)
            return
        self.add([], algorithm.take_records())
        before, self._spent = self._spent, self.stopwatch.read()
        row: Row = {
            "frames": clock.frames,
            "seconds": round(seconds, 3),
            "updates": clock.updates,
            "episodes": clock.episodes,
            "frames_per_second": round((clock.frames - self._rate_from) / (now - self._row_started)),
            **(columns("train", self._episodes.results()) if self._episodes.count else {}),
            **{column_name(name): total / count for name, (total, count) in self._sums.items()},
            **({"workers/restarts": self.restarts} if self.restarts else {}),
            **{f"schedule/{name}": algorithm.now(rate) for name, rate in algorithm.schedules().items()},
            **columns(SHARES, shares(self._spent, before)),
            **columns("eval", evaluation or {}),
        }
        logged = algorithm.trainer.callback_metrics.items()
        by_self_log = {column_name(name): float(value) for name, value in logged if name not in self._published}
        self._episodes, self._sums = EpisodeSummary(), {}
        self.logged_at = self._rate_from = clock.frames
        self._row_started = now
        if self._file is not None:
            self._file.append(row | by_self_log)
        self._publish(row, clock.frames, by_self_log)
        for finding in self._alarms.raised_by(row):
            self._console.event(clock.frames, "finding", f"{finding.sign.capitalize()}. {' '.join(finding[1:])}")
        self._events.announce("on_metrics", row | by_self_log)

    def add_evaluation(self, frames: int, results: Results) -> None:
        """For results that come after their row."""
        if self._file is not None:
            self._file.amend(frames, columns("eval", results))
        self._publish(columns("eval", results), frames, {})

    def _publish(self, cells: Row, frames: int, by_self_log: Row) -> None:
        """To Lightning's callbacks, which already have what came by `self.log`, its loggers, and the console."""
        trainer = self._algorithm.trainer
        self._published.update(cells)
        trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in cells.items()})
        for logger in trainer.loggers:
            with self._events.holding_back():
                logger.log_metrics({"frames": frames} | cells | by_self_log, step=frames)
        self._console.row(cells | by_self_log)

    def sync(self) -> None:
        if self._file is not None:
            self._file.sync()

    def forget_episodes(self) -> None:
        self._recent_returns.clear()
        self._episodes = EpisodeSummary()

    def state_dict(self) -> StateDict:
        self.add([], self._algorithm.take_records())
        gathered = {
            "summary": copy.deepcopy(vars(self._episodes)),
            "sums": dict(self._sums),
            "spent": self.stopwatch.read(),
        }
        return {"logged_at": self.logged_at, "recent_returns": list(self._recent_returns), **gathered}

    def load_state_dict(self, state: StateDict) -> None:
        self.logged_at, self._sums = state["logged_at"], dict(state["sums"])
        self.stopwatch.seconds.update(state.get("spent", {}))
        self._recent_returns.extend(state["recent_returns"])
        vars(self._episodes).update(state.get("summary", {}))
        for episode in state.get("episodes", ()):  # as format 1 kept them
            self._episodes.add(Episode(*episode))


def column_name(name: str) -> str:
    """Every column but the clock's starts with a group, so a user's name is never read as a spreadsheet formula."""
    return name if "/" in name and name[0].isalpha() else f"stats/{name}"


def columns(group: str, results: Results) -> Row:
    """A list becomes columns numbered from 1."""
    row: Row = {}
    for name, value in results.items():
        if isinstance(value, list):
            row |= {f"{group}/{name}_{number}": entry for number, entry in enumerate(value, 1)}
        else:
            row[f"{group}/{name}"] = value
    return row
