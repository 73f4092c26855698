"""Starting worker processes so that they need no main guard, leave signals to their parent, and die with it."""

import errno
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.context import BaseContext
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import torch

from lightrl.errors import RunError, UsageError
from lightrl.runtime import fork_server, signals
from lightrl.runtime.devices import one_numpy_thread
from lightrl.runtime.seeding import seed_everything
from lightrl.runtime.streams import forgiving_output

for_life = ExitStack()  # what a worker enters, and never leaves


class WorkerLost(Exception):
    """Says what a process did, to follow its name. `details` is a traceback, if there is one."""

    def __init__(self, what: str, details: str = "") -> None:
        super().__init__(what)
        self.details = details


class Surroundings(NamedTuple):
    """What a worker takes from its parent. A forked one would have those of the moment when the server started."""

    environ: dict[str, str]
    start_method: str | None


class Packed:
    """A function that a worker unpickles only when it needs it: in its parent's surroundings, and able to report."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._pickled = _dumps(function)

    def unpack(self) -> Any:
        return pickle.loads(self._pickled)

    def __call__(self) -> Any:
        return self.unpack()()


def pack(payload: object) -> bytes:
    """Pickles by value whatever a worker could not import: classes from a script, a notebook or a recipe.

    Gymnasium's registry goes along, for a factory that makes an id which the script has registered.
    """
    registry = {}
    for name, spec in gym.registry.items():
        with suppress(Exception):  # it need not be one that this run uses
            registry[name] = cloudpickle.dumps(spec)
    return pickle.dumps((registry, _dumps(payload)))


def _dumps(payload: object) -> bytes:
    try:
        return cloudpickle.dumps(payload)
    except Exception as error:
        raise UsageError(
            f"The algorithm or the environment's factory cannot be sent to worker processes ({error}). Open files, "
            "locks and connections inside the environment's constructor, or use workers=0."
        ) from error


def unpack(packed: bytes) -> Any:
    registry, pickled = pickle.loads(packed)
    payload = pickle.loads(pickled)
    warnings.filterwarnings("ignore", ".*Overriding environment")  # a package that is imported later registers its own
    for name in registry.keys() - gym.registry.keys():
        with suppress(Exception):
            gym.registry[name] = pickle.loads(registry[name])
    return payload


@contextmanager
def spawning(devices: Iterable[torch.device]) -> Iterator[BaseContext]:
    """Gives a context whose processes do not run the user's script again, and are deaf to Ctrl-C while they import.

    On Linux, processes for the CPU are forked from a server that has done the imports. CUDA needs them spawned.
    """
    method = "forkserver" if sys.platform == "linux" and all(each.type == "cpu" for each in devices) else "spawn"
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    method_before = multiprocessing.get_start_method(allow_none=True)
    try:
        multiprocessing.set_start_method(method, force=True)  # torchrl takes no other hint
        with fork_server.stop_signals_blocked():
            if method == "forkserver":
                fork_server.ensure_running()
            yield torch.multiprocessing.get_context(method)
    except (OSError, EOFError) as error:
        raise RunError(f"Cannot start another process ({why_not_started(error)}).") from error
    finally:
        multiprocessing.set_start_method(method_before, force=True)
        sys.modules["__main__"] = main


def why_not_started(error: BaseException) -> str:
    cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    if isinstance(error, EOFError) or getattr(error, "errno", None) == errno.EMFILE:
        return f"{cause}; if too few files may be open, raise `ulimit -n` or lower workers"
    return cause


def become_worker(seed: int, surroundings: Surroundings) -> None:
    signals.leave_to_parent()  # terminals and schedulers signal the whole group; the parent ends us in good order
    os.environ.clear()
    os.environ.update(surroundings.environ)
    # An environment may start processes of its own, as it would in the parent.
    multiprocessing.set_start_method(surroundings.start_method, force=True)
    multiprocessing.current_process().daemon = False
    for_life.enter_context(forgiving_output())
    tune_worker()
    seed_everything(seed)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def tune_worker() -> None:
    torch.set_num_threads(1)
    one_numpy_thread()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def describe_failure(error: BaseException) -> Exception:
    """An error that survives the trip to the parent. Ours already say all there is; others bring their traceback."""
    if isinstance(error, RunError | UsageError):
        message = " ".join([str(error), *getattr(error, "__notes__", ())])
        return RunError(message) if isinstance(error, RunError) else UsageError(message)
    summary = f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(": .")
    return WorkerLost(f"raised {summary}", "".join(traceback.format_exception(error)))


def fatal(error: Exception, who: str) -> Exception:
    """For a process that is never replaced."""
    return RunError(f"{who} {error}.\n\n{error.details}".rstrip()) if isinstance(error, WorkerLost) else error
