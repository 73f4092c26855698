"""Stepping torch's learning-rate schedulers, which Lightning leaves to a module that optimises by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


@dataclass
class _Stepped:
    scheduler: Any
    interval: str  # "step", "epoch" or "evaluation"
    frequency: int
    seen: int  # its `last_epoch` as we left it
    count: int = 0
    is_owed: bool = False
    by_hand: bool = False

    def settle(self, *metric: float) -> None:
        """A step waits until it is needed, so that a scheduler which the user's own code steps is not stepped twice."""
        self.by_hand |= self.scheduler.last_epoch != self.seen
        if self.is_owed and not self.by_hand:
            self.count += 1
            if self.count % self.frequency == 0:
                self.scheduler.step(*metric)
        self.seen, self.is_owed = self.scheduler.last_epoch, False


class Schedulers:
    """The interval "step" is an update of the scheduler's optimiser, and "epoch" a batch with all its updates."""

    def __init__(self, configs: Sequence[tuple[LRScheduler, str, int]] = ()) -> None:
        """Takes each scheduler with its interval and frequency."""
        self._all = [
            _Stepped(
                each, "evaluation" if isinstance(each, ReduceLROnPlateau) else interval, frequency, each.last_epoch
            )
            for each, interval, frequency in configs
        ]
        for each in self._all:
            for group in each.scheduler.optimizer.param_groups:
                group.setdefault("initial_lr", group["lr"])  # torch's mark of a group that a scheduler governs

    def __bool__(self) -> bool:
        return bool(self._all)

    def before_update(self, optimizer: Optimizer) -> None:
        for each in self._all:
            if each.scheduler.optimizer is optimizer and each.interval != "evaluation":
                if each.interval == "step":
                    each.settle()
                each.is_owed = True

    def after_batch(self) -> None:
        for each in self._all:
            if each.interval != "evaluation":
                each.settle()

    def after_evaluation(self, score: float) -> None:
        for each in self._all:
            if each.interval == "evaluation":
                each.is_owed = True
                each.settle(score if each.scheduler.mode == "max" else -score)

    def catch_up(self, updates: int) -> None:
        """For a worker that takes only some of the run's updates."""
        for each in self._all:
            while each.interval != "evaluation" and each.count < updates and not each.by_hand:
                each.is_owed = True
                each.settle()
            each.is_owed = False

    def state_dict(self) -> list[tuple[int, bool]]:
        return [(each.count, each.by_hand) for each in self._all]

    def load_state_dict(self, state: list[tuple[int, bool]] | None) -> None:
        for each, (count, by_hand) in zip(self._all, state or (), strict=False):
            each.count, each.by_hand = count, by_hand


def schedulers_in(configured: object) -> list[tuple[LRScheduler, str, int]]:
    """From any of the forms that Lightning lets `configure_optimizers` return."""
    if isinstance(configured, LRScheduler):
        return [(configured, "epoch", 1)]
    if isinstance(configured, dict) and "scheduler" in configured:
        return [(configured["scheduler"], configured.get("interval", "epoch"), configured.get("frequency", 1))]
    if isinstance(configured, dict):
        return schedulers_in(configured.get("lr_scheduler"))
    return [each for part in configured for each in schedulers_in(part)] if isinstance(configured, list | tuple) else []
