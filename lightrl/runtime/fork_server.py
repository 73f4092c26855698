"""The server that workers are forked from. This imports no torch, so the command can start it before it does."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker, util

from lightrl.runtime import scopes, signals

_LONGEST_SOCKET_FOLDER = 70  # of the 108 bytes that a socket's path may have


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes that are started meanwhile are deaf to Ctrl-C while they import."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it later would unblock the signals
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_early() -> None:
    """It then does its imports while this process does its own."""
    if sys.platform == "linux":
        with suppress(OSError), stop_signals_blocked():  # whatever is wrong is reported when workers are needed
            ensure_running()


def ensure_running() -> None:
    """It must import from our path, not from the working directory, and must not wake CUDA by asking for it."""
    if len(tempfile.gettempdir()) > _LONGEST_SOCKET_FOLDER:
        with scopes.attribute(tempfile, "tempdir", "/tmp"):
            util.get_temp_dir()  # which multiprocessing keeps, and makes its sockets in
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with variables(PYTHONPATH=path, PYTHONSAFEPATH="1", PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        forkserver.set_forkserver_preload(["lightrl.engine.preload"])
        forkserver.ensure_running()


@contextmanager
def variables(**values: str | None) -> Iterator[None]:
    """Sets environment variables for a while. None takes one away."""
    before = {name: os.environ.get(name) for name in values}
    _set_variables(values)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
