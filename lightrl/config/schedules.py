"""Rates that change over a run. A schedule is any function of progress, which goes from 0 to 1 over the budget."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from lightrl.config import checks
from lightrl.config.configurable import Configurable
from lightrl.config.serialization import Missing
from lightrl.errors import UsageError

Rate: TypeAlias = float | Callable[[float], float]


class Linear(Configurable):
    """Holds `start` until progress `after`, moves in a straight line to `end` at progress `until`, then holds that."""

    def __init__(self, start: float, end: float = 0.0, *, after: float = 0.0, until: float = 1.0) -> None:
        self.start = checks.number("start", start, -math.inf)
        self.end = checks.number("end", end, -math.inf)
        self.after = checks.fraction("after", after)
        self.until = checks.fraction("until", until)
        if self.after >= self.until:
            raise UsageError(f"A Linear schedule needs after < until, got after={after} and until={until}.")

    def __call__(self, progress: float) -> float:
        return self.start + self._share(progress) * (self.end - self.start)

    def _share(self, progress: float) -> float:
        return min(max((progress - self.after) / (self.until - self.after), 0.0), 1.0)

    def __repr__(self) -> str:
        named = "".join(f", {name}={value:g}" for name, value in self._given.items() if name not in ("start", "end"))
        return f"{type(self).__name__}({self.start:g}, {self.end:g}{named})"


class Polynomial(Linear):
    """As `Linear`, but what is left of the way is raised to `power`, so that above 1 it moves fast at first."""

    def __init__(self, start: float, end: float = 0.0, *, power: float = 2.0, **span: float) -> None:
        super().__init__(start, end, **span)
        self.power = checks.positive("power", power)

    def __call__(self, progress: float) -> float:
        return self.end + (1 - self._share(progress)) ** self.power * (self.start - self.end)


def value_at(rate: Rate, progress: float) -> float:
    return float(rate(progress)) if callable(rate) else rate


def schedules_in(owner: Configurable, settings: Mapping[str, Any]) -> dict[str, Callable[[float], float]]:
    """Those of its `settings` that the owner's constructor annotates as a `Rate`, and that are schedules."""
    parameters = inspect.signature(type(owner)).parameters
    rates = {name for name, each in parameters.items() if each.annotation in (Rate, Rate | None)}
    return {name: value for name, value in settings.items() if name in rates and callable(value)}


def check_rate(name: str, value: Any, high: float = math.inf) -> Rate:
    """A number from 0 to `high`, or a schedule that starts and ends on one."""
    if not callable(value):
        return checks.number(name, value, high=high)
    if not isinstance(value, Missing):
        for progress in (0.0, 1.0):
            checks.number(f"{name} at progress {progress:g}", value(progress), high=high)
    return value
