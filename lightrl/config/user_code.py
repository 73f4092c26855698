"""Running a user's Python file so that its classes reach workers and its errors point at its own lines."""

import os
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from lightrl.config import trust
from lightrl.errors import UsageError, suggest

FILE_MODULE = "lightrl_file_"


def run_file(path: Path, *, original: Path | None = None) -> ModuleType:
    """Executes a file as a module. A copy is given its `original`, whose siblings it can then import."""
    home = (original or path).resolve()
    trust.check_file(path)
    source = path.read_bytes()
    # The name is not importable, so opening a run never executes the file by accident, nor finds another's classes.
    module = ModuleType(f"{FILE_MODULE}{zlib.crc32(source):08x}")
    module.__file__ = str(home)
    if str(home.parent) not in sys.path:
        sys.path.append(str(home.parent))
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        del sys.modules[module.__name__]
        raise UsageError(locate(error, path)) from error
    return module


def load_module(where: str) -> ModuleType:
    """A module by its name, or a file that ends in .py."""
    if not where.endswith(".py"):
        try:
            return trust.import_module(where)
        except ModuleNotFoundError as error:
            raise UsageError(f"Cannot import {where!r}: {error}.") from error
    if not (file := Path(where).expanduser()).is_file():
        siblings = [path.name for path in file.parent.glob("*.py")]
        raise UsageError(f"There is no file {file}. {suggest(file.name, siblings)}")
    return run_file(file)


def code_in(module: ModuleType, name: str) -> Any:
    """The class or function of that name."""
    if not callable(found := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        where = Path(module.__file__ or "").name if module.__name__.startswith(FILE_MODULE) else module.__name__
        raise UsageError(f"{where} defines no {name!r}. {suggest(name, defined)}")
    trust.check_code(f"{module.__name__}:{name}", found)
    return found


def locate(error: Exception, path: Path) -> str:
    """One line giving the error and the innermost line of the user's file, or of a sibling, that led to it."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{_shorten(error.filename)}, line {error.lineno}: SyntaxError: {error.msg}"
    folder = path.resolve().parent
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).resolve().parent == folder and frame.filename[0] != "<"]
    where = f"{_shorten(own[-1].filename)}, line {own[-1].lineno}" if own else str(path)
    return f"{where}: {error}" if isinstance(error, UsageError) else f"{where}: {type(error).__name__}: {error}"


def _shorten(filename: str) -> str:
    return filename.removeprefix(os.getcwd() + os.sep)
