"""Running a user's Python file so that its classes reach workers and its errors point at its own lines."""

import os
import re
import sys
import traceback
import zlib
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from lightrl.aliases import Settings
from lightrl.config import trust
from lightrl.errors import UsageError, suggest

FILE_MODULE = "lightrl_file_"
_NAME = re.compile(r"(.+\.py|[\w.]+):\w+")
_named_files: dict[str, ModuleType] = {}  # by module name, the files that parts have been taken from


def run_file(path: Path, *, original: Path | None = None) -> ModuleType:
    """Executes a file as a module. A copy is given its `original`, whose siblings it can then import."""
    home = (original or path).resolve()
    trust.check_file(path)
    source = path.read_bytes()
    # The name is not importable, so opening a run never executes the file by accident, nor finds another's classes.
    module = ModuleType(_module_name(source))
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


def _module_name(source: bytes) -> str:
    return f"{FILE_MODULE}{zlib.crc32(source):08x}"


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


def is_name(value: object) -> bool:
    """Whether it reads as `file.py:Name` or `module:Name`."""
    return isinstance(value, str) and bool(_NAME.fullmatch(value))


def load_named(name: str) -> Any:
    """The class or function of a `file.py:Name` or `module:Name`. A file is run once, until it is edited."""
    where, _, attribute = name.rpartition(":")
    if not where.endswith(".py"):
        return code_in(load_module(where), attribute)
    file = Path(where).expanduser().resolve()
    module = _named_files.get(_module_name(file.read_bytes())) if file.is_file() else None
    if module is None or module.__file__ != str(file):
        module = load_module(where)
    trust.check_file(file)
    _named_files[module.__name__] = sys.modules[module.__name__] = module
    return code_in(module, attribute)


def named_file_of(code: Any) -> str | None:
    """The file that `load_named` can find it in again, if it came from one."""
    module = _named_files.get(code.__module__)
    return module.__file__ if module is not None and getattr(module, code.__name__, None) is code else None


def load_parts(settings: Settings, code: Collection[str], instances: Collection[str] = ()) -> Settings:
    """Loads what these settings name. Those among `instances` are also made, with their defaults."""

    def load(setting: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and any(map(is_name, value)):
            return [load(setting, each) for each in value]
        if not is_name(value):
            return value
        found = load_named(value)
        if setting not in instances:
            return found
        try:
            return found()
        except TypeError as error:
            raise UsageError(f"{setting} names {value}, which cannot be made without arguments: {error}.") from error

    return {name: load(name, value) if name in (*code, *instances) else value for name, value in settings.items()}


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
