"""What the names in a stranger's run may reach. Everything that turns a name into code goes through here.

Names that the user typed are taken as they are. Those of a stored run are judged by their kind and their origin, as
docs/recipes.md sets out.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import accumulate
from pathlib import Path
from types import ModuleType

from lightrl.config import origins
from lightrl.config.configurable import Configurable
from lightrl.errors import UsageError
from lightrl.runtime import scopes

_HARMLESS_MODULES = ("torch.nn.functional", "torch.nn.init", "lightrl.envs.partial")
_opening: ContextVar[Path | None] = ContextVar("opening", default=None)


class Untrusted(UsageError):
    def __init__(self, name: object, reason: str) -> None:
        super().__init__(
            f"This run names {name}, which {reason}. If you trust the run, add --trust (trust=True in Python)."
        )


class Harmless:
    """A stored run may make any subclass with its own arguments, as it may a Gymnasium environment."""


def distrusting(run: Path | None) -> AbstractContextManager[None]:
    """`run` is the run's folder, or its checkpoint if it has none. None trusts everything."""
    return scopes.variable(_opening, None if run is None else run.resolve())


def import_module(name: str) -> ModuleType:
    """Each package on the way is looked at before it is run."""
    if (run := _opening.get()) is not None and name != "__main__":
        if not all(part.isidentifier() and part != "__main__" for part in name.split(".")):
            raise Untrusted(name, "is not a module that can be imported safely")
        for package in accumulate(name.split("."), "{}.{}".format):
            if package in sys.modules or (spec := importlib.util.find_spec(package)) is None:
                continue
            file = Path(spec.origin) if spec.has_location and spec.origin else None
            if spec.origin in ("built-in", "frozen") or (file and origins.is_standard_library(file.resolve())):
                raise Untrusted(name, "is part of Python itself")
            if file and _came_with(run, file):
                raise Untrusted(name, "is a file that came with it")
    return importlib.import_module(name)


def check_file(file: Path) -> None:
    """Before a file is run."""
    if (run := _opening.get()) is not None:
        if _came_with(run, file) or (run.is_file() and file.parent == run.parent):
            raise Untrusted(file, "is a file that came with it")
        if not origins.is_own_file(file):
            raise Untrusted(file, "is not a file of your own project")


def check_code(name: str, found: object) -> None:
    """Before a class or a function is handed to anything that may call it."""
    if _opening.get() is None or _is_a_part(found):
        return
    # What counts is where it was defined, since any module can import subprocess.run.
    is_callable_object = not (inspect.isclass(found) or inspect.isroutine(found))
    if is_callable_object and isinstance(found, functools.partial):
        allowed = origins.is_own_module(name.partition(":")[0]) and "." not in name.rpartition(":")[2]
    else:
        allowed = origins.is_own(type(found) if is_callable_object else found)
    if not allowed and not (inspect.isfunction(found) and found.__module__ in _HARMLESS_MODULES):
        raise Untrusted(
            name, "is neither your own code nor a network, an optimiser, an environment or one of lightrl's parts"
        )


def check_arguments(name: str, found: object) -> None:
    """Before code that has passed `check_code` is given stored arguments, with which a function could do anything."""
    is_harmless = _is_a_part(found) or getattr(found, "__module__", None) in _HARMLESS_MODULES
    if _opening.get() is not None and not is_harmless:
        raise Untrusted(name, "would be called with stored arguments")


def _is_a_part(found: object) -> bool:
    import gymnasium as gym
    import numpy as np
    import torch

    kinds = (Configurable, Harmless, torch.nn.Module, torch.optim.Optimizer, gym.Env, gym.vector.VectorEnv, gym.Space)
    return inspect.isclass(found) and (issubclass(found, (*kinds, np.number, np.bool_)) or found in (bool, int, float))


def _came_with(run: Path, file: Path) -> bool:
    """Whether it is in the run's folder, or in a folder of runs around that."""
    forms = {Path(os.path.abspath(file)), file.resolve()}
    if any(each.is_relative_to(run) for each in forms):
        return True
    if not origins.is_own_file(file):
        return False
    here = Path.cwd()
    for folder in run.parents:
        if here.is_relative_to(folder) or str(folder) in sys.path[:1]:  # the user works there, or their script does
            break
        holds_runs = folder.name == "runs" or (folder == run.parent and folder.is_relative_to(here))
        if holds_runs and any(each.is_relative_to(folder) for each in forms):
            return True
    return False
