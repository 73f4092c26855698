"""Starting worker processes so that they need no main guard, leave signals to their parent, and die with it."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from lightrl.errors import RunError, UsageError
from lightrl.randomness import seed_globals

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def pack(payload: Any) -> bytes:
    """Pickles by value whatever a worker could not import: classes from a script, a notebook or a recipe."""
    try:
        return cloudpickle.dumps(payload)
    except Exception as error:
        raise UsageError(
            f"The algorithm or the environment's factory cannot be sent to worker processes ({error}). Open files, "
            "locks and connections inside the environment's constructor, or use workers=0."
        ) from error


@contextmanager
def spawning() -> Iterator[None]:
    """Processes started inside do not run the user's script again, and are deaf to Ctrl-C while they import."""
    can_block = hasattr(signal, "pthread_sigmask")
    if can_block:
        resource_tracker.ensure_running()  # starting it later would unblock the signals
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        if can_block:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


def become_worker(seed: int) -> None:
    # Terminals and schedulers signal the whole group; the parent ends us in good order.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    torch.set_num_threads(1)
    seed_globals(seed)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def describe_failure(error: Exception, who: str) -> Exception:
    """An error that survives the trip to the parent. Ours already say all there is; others bring their traceback."""
    if isinstance(error, RunError | UsageError):
        return (RunError if isinstance(error, RunError) else UsageError)(str(error))
    return RunError(f"{who} failed:\n\n{''.join(traceback.format_exception(error)).rstrip()}")


def end_processes(processes: Iterable[BaseProcess], patience: float) -> None:
    """Waits for each to exit by itself, and kills any that does not."""
    for process in processes:
        try:
            process.join(patience)
        except (ValueError, AssertionError):  # already closed, or never started
            continue
        if process.is_alive():
            process.kill()
            process.join()
            patience = 0.0
