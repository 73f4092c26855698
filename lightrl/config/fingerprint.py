"""A digest of the user's code and of the values that it uses, which is the same wherever their project lies.

It follows functions into their defaults, closures and globals, and classes into their bases and methods. Libraries
count by name alone. Comments, docstrings and line numbers do not count.
"""

import dis
import functools
import hashlib
import importlib.util
import inspect
import io
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator

from lightrl.config import origins

_SIMPLE = (type(None), bool, int, float, complex)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_NO_EFFECT = ("NOP", "RESUME", "EXTENDED_ARG")


def fingerprint(value: object, project: Path | None = None) -> str:
    walk = _Walk(project)
    walk.add(value)
    return walk.hash.hexdigest()[:8]


def portable(text: str, project: Path | None) -> str:
    """With a path inside the project made relative to it."""
    return text if project is None or not text.startswith(f"{project}{os.sep}") else text.removeprefix(str(project))[1:]


class _Walk:
    def __init__(self, project: Path | None) -> None:
        self.hash, self.project = hashlib.sha256(), project
        self._followed: dict[int, object] = {}  # which keeps them alive, so that their ids stay theirs
        self._open: set[int] = set()

    def note(self, *words: Any) -> None:
        self.hash.update(repr(words).encode(errors="backslashreplace"))

    def add(self, value: object) -> None:
        if type(value) in _SIMPLE:
            self.note(value)
        elif isinstance(value, str | PurePath):
            self._add_text(str(value))
        elif id(value) not in self._open:
            self._open.add(id(value))
            with suppress(RecursionError):
                self._add_object(value)
            self._open.discard(id(value))

    def _add_text(self, text: str) -> None:
        self.note("." if text == str(self.project) else portable(text, self.project))
        if text in gym.registry:  # as in gym.make("Mine-v0")
            self.add(gym.registry[text])

    def _add_object(self, value: Any) -> None:
        if isinstance(value, type | FunctionType | ModuleType):
            self._add_code(value)
        elif isinstance(value, torch.Tensor):
            self.note(value.dtype, value.shape)
            self.hash.update(value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.note(value.dtype, value.shape)
            self.hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, bytes | bytearray):
            self.hash.update(value)
        elif type(value) in (list, tuple):
            self.note(len(value))
            for item in value:
                self.add(item)
        elif type(value) is dict:
            self.add([[key, item] for key, item in value.items() if key != "_np_random"])
        elif isinstance(value, set | frozenset):
            self.note(sorted(fingerprint(item, self.project) for item in value))
        elif isinstance(value, EnvSpec):
            self._add_registration(value)
        elif isinstance(value, functools.partial):
            self.add([value.func, value.args, dict(sorted(value.keywords.items()))])
        elif inspect.ismethod(value):
            self.add([value.__func__, value.__self__])
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, property):
            self.add([value.fget, value.fset])
        elif isinstance(value, functools.cached_property):
            self.add(value.func)
        elif isinstance(value, torch.nn.Module) and not origins.is_own(type(value)):
            self.add([repr(value), dict(value.state_dict())])
        else:
            self._add_instance(value)

    def _add_instance(self, value: Any) -> None:
        """By what pickle would keep of it. Generators, files and the environment's variables are no settings."""
        self.add(type(value))
        if isinstance(value, (*_GENERATORS, io.IOBase)) or value is os.environ:
            return
        if hasattr(type(value), "fingerprinted"):
            return self.add(value.fingerprinted())
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # as from functools.cache
            return self.add(value.__wrapped__)
        with suppress(Exception):  # locks and handles each refuse in their own way
            reduced = value.__reduce_ex__(2)
            parts = [reduced] if isinstance(reduced, str) else reduced[1:5]
            self.add([list(part) if isinstance(part, Iterator) else part for part in parts])

    def _add_registration(self, spec: EnvSpec) -> None:
        if spec.namespace != "lightrl":
            maker = spec.entry_point or spec.vector_entry_point
            if isinstance(maker, str):
                with suppress(ImportError, AttributeError):
                    maker = (
                        load_env_creator(maker) if _own_file(maker.partition(":")[0]) or "__main__" in maker else None
                    )
            own = maker if callable(maker) and (origins.is_own(maker) or isinstance(maker, functools.partial)) else None
            self.add([own, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers])

    def _add_code(self, code: Any) -> None:
        name = getattr(code, "__qualname__", "")
        if isinstance(code, ModuleType):
            return self._add_module(code.__name__)
        home = code.__globals__.get("__name__", "") if isinstance(code, FunctionType) else code.__module__
        if not origins.is_own_module(home or "builtins"):
            if isinstance(code, FunctionType) and hasattr(code, "__wrapped__"):
                return self.add(code.__wrapped__)
            self.note((home or "").partition(".")[0], name)
            return self.add(list(_closure(code).values())) if isinstance(code, FunctionType) else None
        self.note(name.rpartition(".")[2])
        if id(code) in self._followed:
            return
        self._followed[id(code)] = code
        if isinstance(code, FunctionType):
            self.add([code.__defaults__, code.__kwdefaults__])
            return self._add_instructions(code.__code__, {**code.__globals__, **_closure(code)})
        self.add(code.__bases__)
        for key, member in sorted(vars(code).items()):
            # Python and its decorators keep their own books under names with underscores around them.
            if not (key.startswith("_") and (key.endswith("_") or key == "_abc_impl")) or inspect.isfunction(member):
                self.add([key, member])

    def _add_instructions(self, code: CodeType, scope: Mapping[str, Any]) -> None:
        steps = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]
        assigned = {each.argval for each in steps if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}  # state, then
        self.note(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        for place, step in enumerate(steps):
            if isinstance(step.argval, CodeType):
                hidden = {*assigned, *code.co_cellvars}
                self._add_instructions(step.argval, {name: each for name, each in scope.items() if name not in hidden})
                continue
            self.note(step.opname)
            self.add(step.argval)
            if step.opname == "IMPORT_NAME":
                self._add_module(step.argval)
            is_read = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME") and step.argval in scope
            if is_read and step.argval not in (*assigned, *code.co_cellvars, "__file__", "__name__"):
                self.add(_part_used(scope[step.argval], steps[place + 1 : place + 9]))

    def _add_module(self, name: str) -> None:
        """One that is used whole, or imported inside a function, counts by all its text."""
        if (file := _own_file(name)) is not None:
            self.hash.update(file.read_bytes().replace(b"\r\n", b"\n"))


def _own_file(module: str) -> Path | None:
    with suppress(ImportError, ValueError, AttributeError):
        top = importlib.util.find_spec(module.partition(".")[0])
        if top is not None and (top.origin is None or (top.has_location and origins.is_own_file(Path(top.origin)))):
            spec = importlib.util.find_spec(module)
            if spec is not None and spec.origin is not None and origins.is_own_file(Path(spec.origin)):
                return Path(spec.origin)
    return None


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


def _part_used(value: Any, following: list[dis.Instruction]) -> Any:
    """Of `args.gravity` or `config["gravity"]` only that entry counts, not the seed and the folder beside it."""
    while following:
        step, attributes = following[0], getattr(value, "__dict__", {})
        is_library = isinstance(value, ModuleType) and not origins.is_own_module(value.__name__)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in attributes and not is_library:
            value, following = attributes[step.argval], following[1:]
        elif (
            step.opname == "LOAD_CONST" and type(value) is dict and _subscripts(following[1:2]) and step.argval in value
        ):
            value, following = value[step.argval], following[2:]
        else:
            break
    return value


def _subscripts(steps: list[dis.Instruction]) -> bool:
    return any(step.opname == "BINARY_SUBSCR" or step.argrepr == "[]" for step in steps)
