"""The signals on which a run saves and stops, and which its workers leave to it."""

import os
import signal
import threading
import time
from typing import Any

# Slurm sends SIGUSR1 ahead of a job's end, if asked to, and a closing terminal sends SIGHUP.
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)
)


class Aborted(SystemExit):
    """A second Ctrl-C, which does not wait for a checkpoint."""


class StopSignals:
    """Turns the first stop signal into a flag, so that the run ends between batches."""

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
        if threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            # nohup ignores SIGHUP, and a launcher may have its own use for SIGUSR1.
            if number in (signal.SIGINT, signal.SIGTERM) or handler is signal.SIG_DFL or _is_ours(handler):
                self._previous.setdefault(number, signal.signal(number, self._handle))

    def pass_on(self) -> None:
        """Ends the caller as the signal would have, now that the run is saved."""
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def _handle(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1.0:  # launchers pass on an echo
            raise Aborted(128 + number)


def leave_to_parent() -> None:
    """For a worker. A handler that does nothing, unlike SIG_IGN, is not inherited by the programs that it starts."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _do_nothing)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _do_nothing(number: int, frame: object) -> None:
    pass


def _is_ours(handler: object) -> bool:
    return handler is _do_nothing or isinstance(getattr(handler, "__self__", None), StopSignals)


def _restore_defaults() -> None:
    """A process that an environment forks must end when it is told to."""
    for number in STOP_SIGNALS:
        if _is_ours(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_defaults)
