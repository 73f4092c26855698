"""Where a run's time goes."""

import time

ACTIVITIES = ("collection", "updates", "evaluation", "saving", "other")


class Stopwatch:
    """Every moment counts towards one activity."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._activity, self._since = "other", time.perf_counter()

    def turn_to(self, activity: str) -> None:
        now = time.perf_counter()
        self.seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now

    def read(self) -> dict[str, float]:
        self.turn_to(self._activity)
        return dict(self.seconds)


def shares(seconds: dict[str, float], before: dict[str, float] | None = None) -> dict[str, float]:
    """Of the time between two readings."""
    spent = {name: each - (before or {}).get(name, 0.0) for name, each in seconds.items()}
    return {name: round(each / (sum(spent.values()) or 1.0), 4) for name, each in spent.items()}
