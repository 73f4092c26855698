"""Faults that are sure from a few rows of metrics, so that a run can name them as it trains."""

from collections import deque
from collections.abc import Iterator

from lightrl.aliases import Plain
from lightrl.diagnosis.evidence import Finding, first_value, statistic
from lightrl.runtime.text import figure
from lightrl.storage.metrics_file import Row

_RECENT_ROWS = 5
_HUGE_KL, _LARGE_KL = 1.0, 0.3
_MARGIN = 10  # over the values that typical rewards could add up to, since a few may be far larger


class Alarms:
    """Is shown each row in turn, and raises each sign once. `settings` are the algorithm's, as config.json has them."""

    def __init__(self, settings: Plain) -> None:
        self.raised: set[str] = set()
        self._settings = settings
        self._kls: deque[float] = deque(maxlen=_RECENT_ROWS)
        self._largest_return = self._largest_reward = self._longest = 0.0

    def raised_by(self, row: Row) -> list[Finding]:
        news = [each for each in (*self._large_steps(row), *self._runaway(row)) if each.sign not in self.raised]
        self.raised.update(each.sign for each in news)
        return news

    def _large_steps(self, row: Row) -> Iterator[Finding]:
        """A policy that is wrecked by its first updates then stands still, so there one row is enough."""
        if (kl := statistic(row, "kl")) is None:
            return
        self._kls.append(kl)
        if (kl > _HUGE_KL and len(self._kls) <= 2) or sum(each > _LARGE_KL for each in self._kls) >= 3:
            yield large_steps(max(self._kls), self._settings)

    def _runaway(self, row: Row) -> Iterator[Finding]:
        if "train/return_mean" in row and (length := row.get("train/length_mean")):
            size = abs(row["train/return_mean"]) + 2 * row.get("train/return_std", 0)
            self._largest_return, self._longest = max(self._largest_return, size), max(self._longest, length)
            self._largest_reward = max(self._largest_reward, size / length)
        q, gamma = statistic(row, "q"), first_value(self._settings.get("gamma"))
        if q is None or gamma is None or not (horizon := 1 / (1 - gamma) if gamma < 1 else self._longest):
            return
        if self._settings.get("normalize_rewards"):
            possible = horizon
        elif self._longest:
            possible = max(self._largest_return, max(self._largest_reward, 1) * horizon)
        else:
            possible = horizon * 100  # nothing shows the size of a data set's rewards
        possible *= max(first_value(self._settings.get("reward_scale")) or 1, 1)
        possible += horizon * min(statistic(row, "temperature") or 0, 1) * abs(statistic(row, "entropy") or 0)
        if abs(q) > _MARGIN * possible:
            slower = "raise target_every" if "target_every" in self._settings else "lower tau"
            yield Finding(
                "runaway values",
                f"The mean Q-value reached {figure(q)} at {row['frames']:,.0f} frames, where these rewards add up to "
                f"about {figure(possible)} at most.",
                f"Lower lr or gamma, {slower}, or raise n_step.",
            )


def large_steps(kl: float, settings: Plain) -> Finding:
    lr = first_value(settings.get("lr"))
    return Finding(
        "steps too large",
        f"The updates on one rollout moved the policy by a KL of {figure(kl)}, where about 0.01 is usual.",
        f"Lower lr{f' from {lr:g}' if lr else ''}, lower epochs, or set target_kl=0.02.",
    )
