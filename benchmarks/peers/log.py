"""What a contender reports of one run, timed from the moment that its process was launched."""

import resource
import statistics
import time
from collections.abc import Callable

from work import RACE_SECONDS, Work

RECENT_EPISODES = 10


class Log:
    def __init__(self, work: Work, launched: float) -> None:
        self.work, self._launched = work, launched
        self._marks: list[tuple[float, int]] = []
        self._returns: list[float] = []
        self._checked = 0
        self.figures: dict[str, float] = {}

    def seconds(self) -> float:
        return time.time() - self._launched

    def collected(self, frames: int) -> None:
        """Call it at the same point of each of many rollouts."""
        self._marks.append((self.seconds(), frames))

    def episode(self, total_reward: float) -> None:
        self._returns.append(total_reward)
        recent, goal = self._returns[-RECENT_EPISODES:], self.work.goal
        if goal and not self.work.is_race and len(recent) == RECENT_EPISODES and statistics.fmean(recent) >= goal:
            self.figures.setdefault("goal_seconds", self.seconds())

    def race_is_over(self, frames: int, evaluate: Callable[[], float]) -> bool:
        """The clock stands still while it evaluates."""
        if not self.work.is_race or frames < self._checked + self.work.rollout_steps:
            return False
        self._checked, stopped = frames, self.seconds()
        if won := evaluate() >= self.work.goal:
            self.figures["goal_seconds"] = stopped
        self._launched += self.seconds() - stopped
        return won or stopped > RACE_SECONDS

    def conclude(self, evaluate: Callable[[], float] | None = None) -> dict[str, float]:
        """The steady rate leaves out the warm-up, and a tenth of what follows."""
        if self.work.is_race:
            return self.figures | {"startup_seconds": self._marks[0][0]}
        learning = [mark for mark in self._marks if mark[1] > self.work.warmup_frames]
        (then, before), (now, frames) = learning[len(learning) // 10], learning[-1]
        self.figures |= {
            "startup_seconds": self._marks[0][0],
            "frames_per_second": (frames - before) / (now - then),
            "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        }
        return self.figures | ({"return": evaluate()} if evaluate and self.work.episodes else {})
