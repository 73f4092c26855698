"""Finds the Python values that an update reads as it is traced. Those that it never reads are free to change.

Objects and modules keep their attributes and globals in dicts. For the length of a trace, the keys of such a dict are
swapped for equal ones that report a lookup, and a class's attributes for descriptors that do. A value that is looked up
goes into the snapshot, and is watched in its turn before the update gets it.
"""

import builtins
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, GenericAlias, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from lightrl.errors import Untraceable
from lightrl.fast import switch, updates
from lightrl.fast.graphs import unrecorded
from lightrl.fast.snapshot import Container, Snapshot, refill
from lightrl.runtime import tracing

# Their functions depend only on their arguments, or have effects that a graph records. The rest of Python's own
# library, such as time, random and os, stops a trace.
_PURE_LIBRARIES = {
    *("torch", "tensordict", "lightning", "numpy", "gymnasium", "typing_extensions"),
    *("abc", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "itertools"),
    *("argparse", "math", "numbers", "operator", "thread", "types", "typing"),
}
_CONSTANTS = (bool, int, float, complex, str, bytes, range, slice, Enum, np.generic, np.ufunc, np.dtype, GenericAlias)
_STATELESS = (object, type(None), type(...), MethodDescriptorType)
_CODE = (FunctionType, ModuleType, type, staticmethod, classmethod)
_WRAPPERS = (MethodType, BuiltinFunctionType, staticmethod, classmethod, property, partial)
_UNWATCHED = {"_compiled_call_impl", "_abc_impl"}
_REFUSED = {"clock": "it reads clock", "_trainer": "it calls log of lightning, or reads global_step or the trainer"}
_REFUSED |= {"open": "it calls open", "print": "it calls print"}
_OPAQUE = ("torch", "types", "typing")  # whose objects without attributes are constants, such as a dtype
_PARTS = ("_modules", "_parameters", "_buffers")
_DEFAULTS_OF = attrgetter("__defaults__", "__kwdefaults__")
_MOST_ITEMS = 10_000
_one_at_a_time = threading.Lock()


class Unwatched:
    """A trace looks no further into it, and undoes nothing there."""


class _ReportingKey(str):
    name: str
    report: Callable[[str], None]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        self.report(self.name)
        return self.name == other


class _ReportingAttribute:
    def __init__(self, value: object, report: Callable[[], None]) -> None:
        self.value, self.report = value, report

    def __get__(self, instance: object, owner: type) -> object:
        self.report()
        bind = getattr(type(self.value), "__get__", None)
        return self.value if bind is None else bind(self.value, instance, owner)


class Reads:
    """What one trace has read, in its `snapshot`."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self._objections: list[Untraceable] = []  # kept, since the update's own code may catch them
        self._seen: dict[int, object] = {}
        self._reported: set[tuple[int, str]] = set()
        self._namespaces: dict[int, Sized] = {id(vars(tracing)): ()}  # a report looks there itself
        self._restore = ExitStack()

    @contextmanager
    def watching(self, step: MethodType, stand_ins: dict[str, object]) -> Iterator[None]:
        """Undoes whatever the step does meanwhile, and refuses it if it has changed a Python value.

        Until then, the step's object has the `stand_ins` as attributes.
        """
        self._ignored = {id(each) for each in (*stand_ins.values(), tracing.current, switch.state)}
        self._own = vars(step.__self__)
        numpy_state = repr(np.random.get_state())
        with ExitStack() as stack:
            stack.callback(self.snapshot.undo)
            try:
                with _one_at_a_time, self._restore:
                    for attribute, stand_in in stand_ins.items():
                        self._lend(self._own, attribute, stand_in)
                    for function in (__import__, open, print):
                        self._lend(vars(builtins), function.__name__, partial(self._call_builtin, function))
                    self._follow(step, "the update")
                    yield
            finally:
                if self._objections:
                    raise self._objections[0]
            if name := self.snapshot.changed():
                raise Untraceable(f"it changes {name}")
        if repr(np.random.get_state()) != numpy_state:
            raise Untraceable("it draws NumPy's random numbers")
        self._sizes = list(map(len, self._namespaces.values()))

    def _lend(self, space: dict[str, object], name: str, value: object) -> None:
        self._restore.callback(
            partial(space.__setitem__, name, space[name]) if name in space else partial(space.pop, name)
        )
        space[name] = value

    def has_new_names(self) -> bool:
        """A name that was absent had no key to report a lookup, so only a new trace can tell whether it matters."""
        return list(map(len, self._namespaces.values())) != self._sizes

    def add_optimizer(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        """With its state for these parameters."""
        self.snapshot.hooks += [vars(optimizer)[name] for name in updates.HOOKS]
        for parameter in parameters:
            state, rare = optimizer.state[parameter], parameter is not parameters[0]
            self._keep("state", lambda each: optimizer.state.get(each), parameter, state, rare=rare)
        self.snapshot.add("param_groups", len, optimizer.param_groups, len(optimizer.param_groups))
        for group in optimizer.param_groups:
            for name in group.keys() & {"params", "betas", "alpha", "eps", "weight_decay"}:
                self._keep(name, group.get, name, group[name])

    def _call_builtin(self, function: Callable[..., Any], *args: object, **kwargs: object) -> object:
        if function.__name__ != "__import__":
            self._report(vars(builtins), function.__name__, None)
        result = function(*args, **kwargs)
        if isinstance(result, ModuleType) and args[1:] and id(args[1]) in self._namespaces:  # the importer's globals
            self._report(sys.modules, result.__name__, result)
        return result

    def _report(self, space: Mapping[str, object], name: str, value: object) -> None:
        if tracing.current.tracer is None or id(value) in self._ignored or (id(space), name) in self._reported:
            return
        self._reported.add((id(space), name))
        with unrecorded():
            try:
                if name in _REFUSED:
                    raise Untraceable(_REFUSED[name])
                if name in switch.HOOKS:
                    if value:
                        raise Untraceable("a module has a hook")
                    self.snapshot.hooks.append(value)
                elif name not in _UNWATCHED:
                    is_layout = name in _PARTS and not (name == "_buffers" and value)
                    rare = space is not self._own and (is_layout or isinstance(value, _CODE))
                    self._keep("a module or a tensor" if name in _PARTS else name, space.get, name, value, rare=rare)
            except Untraceable as objection:
                self._objections.append(objection)
                raise
        if isinstance(space, dict):
            self.snapshot.undo_steps.append(partial(space.__setitem__, name, value))

    def _keep(self, name: str, get: Callable[[Any], object], key: object, value: object, *, rare: bool = False) -> None:
        self._follow(value, name)
        self.snapshot.add(name, get, key, value, rare=rare)

    def _follow(self, value: object, name: str) -> None:
        if isinstance(value, _CONSTANTS) or type(value) in _STATELESS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.snapshot.add_tensor(value)
        elif type(value) is np.ndarray:
            self.snapshot.add_array(name, value)
        elif isinstance(value, Unwatched):
            pass
        elif isinstance(value, ModuleType):
            if not _is_pure(value.__name__, name):
                self._watch_dict(vars(value))
        elif isinstance(value, type):
            for kind in value.__mro__:
                if not _is_pure(kind.__module__, name):
                    self._watch_class(kind)
        elif isinstance(value, FunctionType):
            self._follow_function(value, name)
        elif isinstance(value, weakref.ref):
            self._follow(value(), name)
        elif isinstance(value, _WRAPPERS):
            self._follow(tuple(gc.get_referents(value)), name)
        else:
            self._follow_object(value, name)

    def _follow_object(self, value: object, name: str) -> None:
        if hasattr(value, "__dict__") and not (getattr(value, "__slots__", ()) or isinstance(value, np.ndarray)):
            self._watch_dict(vars(value))
        elif not (isinstance(value, Container | tuple | frozenset) or _package(type(value).__module__) in _OPAQUE):
            raise Untraceable(f"it uses {name}, a {type(value).__name__} that could change unseen")
        self._follow(type(value), name)
        if isinstance(value, Container):
            if len(value) > _MOST_ITEMS:
                raise Untraceable(f"{name} is too large to watch")
            self.snapshot.undo_steps.append(partial(refill, value, value.copy()))
        if isinstance(value, Container | tuple | frozenset):
            for item in list(value.values() if isinstance(value, dict) else value):
                self._follow(item, name)

    def _follow_function(self, function: FunctionType, name: str) -> None:
        if _is_pure(function.__globals__.get("__name__", ""), name):
            self._follow(getattr(function, "__wrapped__", None), name)  # as under torch.no_grad
            return
        self._watch_dict(function.__globals__)
        if vars(function):
            self._watch_dict(vars(function))
        if any(defaults := _DEFAULTS_OF(function)):
            self._keep("a default argument", _DEFAULTS_OF, function, defaults, rare=True)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                self._keep("a variable of a closure", attrgetter("cell_contents"), cell, cell.cell_contents)
                self.snapshot.undo_steps.append(partial(setattr, cell, "cell_contents", cell.cell_contents))

    def _watch_dict(self, space: dict[str, object]) -> None:
        if id(space) in self._namespaces:
            return
        self._namespaces[id(space)], before = space, dict(space)

        def report(name: str) -> None:
            if not _is_special(name):
                self._report(space, name, before[name])

        def restore() -> None:
            now = {key.name if type(key) is _ReportingKey else key: value for key, value in space.items()}
            refill(space, now)
            for name in now.keys() - before.keys():
                if not _is_special(name):
                    self._objections.append(Untraceable(f"it changes {name}"))
                    self.snapshot.undo_steps.append(partial(space.pop, name, None))

        reporting = {}
        for name, value in before.items():
            key = _ReportingKey(name)
            key.name, key.report = name, report
            reporting[key] = value
        self._restore.callback(restore)
        refill(space, reporting)

    def _watch_class(self, kind: type) -> None:
        if id(kind) in self._namespaces or issubclass(kind, Enum):
            return
        self._namespaces[id(kind)] = own = vars(kind)

        def restore(name: str, stand_in: _ReportingAttribute) -> None:
            if own.get(name) is not stand_in:
                self._objections.append(Untraceable(f"it changes {name}"))
            type.__setattr__(kind, name, stand_in.value)

        for name, value in list(own.items()):
            if isinstance(value, property):
                self._keep(name, own.get, name, value, rare=True)
            elif isinstance(value, FunctionType) or not (_is_special(name) or hasattr(type(value), "__set__")):
                stand_in = _ReportingAttribute(value, partial(self._report, own, name, value))
                type.__setattr__(kind, name, stand_in)
                self._restore.callback(restore, name, stand_in)


def _is_pure(module: str, name: str) -> bool:
    """Whether it is a library that needs no watching. Refuses one that cannot be watched."""
    if (package := _package(module)) in _PURE_LIBRARIES:
        return True
    if package in sys.stdlib_module_names:
        raise Untraceable(f"it calls {name}" if name == package else f"it uses {name}, of {package}")
    return False


def _package(module: str) -> str:
    return module.partition(".")[0].removeprefix("_")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
