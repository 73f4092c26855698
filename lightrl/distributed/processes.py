"""Starting worker processes so that they need no main guard, leave signals to their parent, and die with it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from lightrl.errors import RunError, UsageError
from lightrl.runtime.devices import keep_freed_memory, one_numpy_thread
from lightrl.runtime.seeding import seed_everything

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class WorkerLost(Exception):
    """Says what a process did, to follow its name. `details` is a traceback, if there is one."""

    def __init__(self, what: str, details: str = "") -> None:
        super().__init__(what)
        self.details = details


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
def spawning(devices: Iterable[torch.device]) -> Iterator[Any]:
    """Gives a context whose processes do not run the user's script again, and are deaf to Ctrl-C while they import.

    On Linux, processes for the CPU are forked from a server that has done the imports. CUDA needs them spawned.
    """
    method = "forkserver" if sys.platform == "linux" and all(each.type == "cpu" for each in devices) else "spawn"
    can_block = hasattr(signal, "pthread_sigmask")
    if can_block:
        resource_tracker.ensure_running()  # starting it later would unblock the signals
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    method_before = multiprocessing.get_start_method(allow_none=True)
    try:
        multiprocessing.set_start_method(method, force=True)  # torchrl takes no other hint
        if method == "forkserver":
            _ensure_fork_server()
        yield torch.multiprocessing.get_context(method)
    finally:
        multiprocessing.set_start_method(method_before, force=True)
        sys.modules["__main__"] = main
        if can_block:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


def _ensure_fork_server() -> None:
    """It must import from our path, not from the working directory, and must not wake CUDA by asking for it."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with variables(PYTHONPATH=path, PYTHONSAFEPATH="1", PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        forkserver.set_forkserver_preload(["lightrl.distributed.preload"])
        forkserver.ensure_running()


@contextmanager
def variables(**values: str) -> Iterator[None]:
    """Environment variables for the processes that are started inside."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def become_worker(seed: int, environ: Mapping[str, str]) -> None:
    """`environ` is the parent's, since a forked worker has that of the moment when the server started."""
    # Terminals and schedulers signal the whole group; the parent ends us in good order.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    os.environ.clear()
    os.environ.update(environ)
    tune_worker()
    seed_everything(seed)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def tune_worker() -> None:
    torch.set_num_threads(1)
    one_numpy_thread()
    keep_freed_memory()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def describe_failure(error: Exception) -> Exception:
    """An error that survives the trip to the parent. Ours already say all there is; others bring their traceback."""
    if isinstance(error, RunError | UsageError):
        return (RunError if isinstance(error, RunError) else UsageError)(str(error))
    summary = f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(": .")
    return WorkerLost(f"raised {summary}", "".join(traceback.format_exception(error)))


def death_of(process: BaseProcess | None) -> WorkerLost:
    if process is None:
        return WorkerLost("died as it started")
    process.join(5.0)  # its pipe closes before its exit code is known
    return WorkerLost(f"died (exit code {process.exitcode}), as when it runs out of memory or a simulator crashes")


def fatal(error: Exception, who: str) -> Exception:
    """For a process that is never replaced."""
    return RunError(f"{who} {error}.\n\n{error.details}".rstrip()) if isinstance(error, WorkerLost) else error


def end_processes(processes: Iterable[BaseProcess], patience: float) -> None:
    """Waits that long in all for them to exit by themselves, and kills any that does not."""
    deadline = time.monotonic() + patience
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0.0))
        if process.is_alive():
            process.kill()
            process.join()
