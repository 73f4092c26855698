"""Process-wide settings that a run borrows and gives back: signals, threads, and Lightning's chatter."""

import logging
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightrl.distributed.processes import STOP_SIGNALS
from lightrl.runtime.devices import one_numpy_thread

_IRRELEVANT_WARNINGS = (
    "GPU available but not used",
    "You're resuming from a checkpoint that ended before the epoch ended",
    r"Found \d+ module\(s\) in eval mode",
    r".*LeafSpec",
    "`LightningModule.configure_optimizers` returned `None`",
)


class StopSignals:
    """Turns the first SIGINT or SIGTERM into a flag, so that the run ends between batches. A second Ctrl-C aborts."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> None:
        self.install()

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def install(self) -> None:
        """Call again once the Trainer has started, since it puts in a SIGTERM handler that exits without saving."""
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._previous.setdefault(number, signal.signal(number, self._handle))

    def pass_on(self) -> None:
        """Ends the caller as the signal would have, now that the run is saved."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def _handle(self, number: int, frame: Any) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1.0:  # launchers pass on an echo
            raise SystemExit(128 + number)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with one_numpy_thread():
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hides its tips and start-up report, and the warnings that do not apply to a stream of rollouts."""
    loggers = [logging.getLogger(f"lightning.{package}.utilities.rank_zero") for package in ("pytorch", "fabric")]
    loggers.append(logging.getLogger("lightning.pytorch.accelerators.cuda"))
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
