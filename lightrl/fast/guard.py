"""Finds the Python values that an update depends on, and notices when one changes. A graph would have frozen them."""

import builtins
import dis
import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from operator import call, is_
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# Libraries whose functions depend on nothing but their arguments, or whose effects a graph records.
_TRACEABLE = {
    "lightrl",
    "math",
    "tensordict",
    "torch",
    "builtins",
    "operator",
    "_operator",
    "typing",
    "typing_extensions",
}
_LIBRARIES = {"lightning", "lightning_utilities", "numpy", "gymnasium", *sys.stdlib_module_names}
_IMPURE_BUILTINS = {"delattr", "eval", "exec", "globals", "id", "input", "next", "open", "print", "setattr", "vars"}
_CHANGES_BY_ITSELF = {"clock", "mixture", "replay", "updater"}  # an algorithm's attributes
_NOT_FOLLOWED = {*_CHANGES_BY_ITSELF, "_records", "_trainer", "_compiled_call_impl"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CONSTANT = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, np.generic, np.ufunc, np.dtype),
    *(torch.dtype, torch.device, torch.memory_format, FunctionType, BuiltinFunctionType, property),
    *(classmethod, staticmethod),
)
_MOST_ITEMS = 10_000


class Guard:
    """Watches one eager update. It follows every name that the code used, from the algorithm and from the globals and
    the closures of the user's functions.

    Attributes:
        objection: why the update cannot be a graph, if it cannot. It follows the word "because".
        tensors: each tensor that was found, with a copy from before the user's code could touch it.
    """

    def __init__(self, root: nn.Module, unwatched: Collection[CodeType]) -> None:
        """Nothing that is called from within the `unwatched` functions counts."""
        self._root, self._unwatched = root, unwatched
        self.objection: str | None = None
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._names = {"_modules", "_parameters", "_buffers", "training"}
        self._assigned: set[str] = set()
        self._users_names: set[str] = set()
        self._users_code: set[CodeType] = set()
        self._nested: set[CodeType] = set()
        self._other_roots: list[tuple[Any, str]] = []
        self._muted_in: FrameType | None = None
        self._aliases: list[tuple[Tensor, Tensor]] = []  # which keep the data that each tensor had
        self._known: set[tuple[int, Any]] = set()
        self._getters: list[Callable[[Any], Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[tuple[Iterable[Any], list[Any], str]] = []

    def watch(self, update: Callable[[], Any]) -> Any:
        self._follow_all()
        before, collects = sys.getprofile(), gc.isenabled()
        gc.disable()  # a finaliser would pass for a part of the update
        sys.setprofile(self._on_event)
        try:
            result = update()
        finally:
            sys.setprofile(before)
            if collects:
                gc.enable()
        self._follow_all()
        self.settle()
        if name := self.changed():
            self._object(f"it changes {name}")
        return result

    def hold(self, mapping: dict[Any, Any], keys: Iterable[Any]) -> None:
        """Also guards these entries, and what they contain. Call `settle` afterwards."""
        for key in keys:
            self._entry(mapping, key, set())

    def hold_state(self, optimizer: Optimizer) -> None:
        """Guards the state that it has now. It may gain more, for the parameters of another graph."""
        self._entry(vars(optimizer), "state", {id(optimizer.state)})
        self.hold(optimizer.state, list(optimizer.state))

    def settle(self) -> None:
        self._views = [view for view, _, _ in self._containers]
        self._items = [item for _, items, _ in self._containers for item in items]
        self._leaves = [each for each, _ in self.tensors.values() if isinstance(each, nn.Parameter)]
        self._flags = self._read_flags()

    def forget_copies(self) -> None:
        self.tensors = {}

    def _read_flags(self) -> list[bool]:
        return [
            each.requires_grad and not (each._backward_hooks or each._post_accumulate_grad_hooks)
            for each in self._leaves
        ]

    def changed(self) -> str | None:
        """The name of a value that is no longer what it was."""
        if not all(map(is_, map(call, self._getters, self._keys), self._values)):
            for place, (get, key, before) in enumerate(zip(self._getters, self._keys, self._values, strict=True)):
                now = self._values[place] = get(key)
                if now is not before and not (type(now) is type(before) and np.isscalar(now) and now == before):
                    return "a variable of a closure" if key == "cell_contents" else _name(key)
        items = list(chain.from_iterable(self._views))
        if len(items) != len(self._items) or not all(map(is_, items, self._items)):
            for view, before, name in self._containers:
                if len(now := list(view)) != len(before) or not all(map(is_, now, before)):
                    return "a hook" if name.endswith("hooks") else "a module or a tensor" if name[0] == "_" else name
        if not all(tensor.is_set_to(alias) for tensor, alias in self._aliases):
            return "the data of a tensor"
        return None if self._read_flags() == self._flags else "which parameters take gradients"

    def _object(self, reason: str) -> None:
        self.objection = self.objection or reason

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._muted_in is not None:
            self._muted_in = None if event == "return" and frame is self._muted_in else self._muted_in
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call" and frame.f_code in self._users_code:
            owner = argument.__self__
            home = getattr(owner, "__name__", "") if isinstance(owner, ModuleType) else type(owner).__module__
            is_harmless = owner is None or isinstance(owner, Tensor | dict) or _package(home) in _TRACEABLE
            if not is_harmless or (owner is builtins and argument.__name__ in _IMPURE_BUILTINS):
                self._object(f"{frame.f_code.co_name} calls {argument.__name__}")

    def _on_call(self, frame: FrameType) -> None:
        code, package = frame.f_code, _package(frame.f_globals.get("__name__", ""))
        if code in self._unwatched:
            self._muted_in = frame
            return
        self._names.update(code.co_names)
        if package in _TRACEABLE or package.startswith("namedtuple_") or code in self._users_code:
            return
        is_harmless = package in ("contextlib", "abc", "enum") or code.co_name in ("device", "dtype")
        if package not in _LIBRARIES:
            self._add_users_code(code, frame.f_globals)
        elif (caller := frame.f_back) and caller.f_code in self._users_code and not is_harmless:
            self._object(f"{caller.f_code.co_name} calls {code.co_name} of {package}")

    def _add_users_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
        self._users_code.add(code)
        self._names |= names
        self._users_names |= names
        self._nested.update(each for each in code.co_consts if isinstance(each, CodeType))
        for name in names & (_CHANGES_BY_ITSELF | ({"grad"} if "autograd" not in names else set())):
            self._object(f"{code.co_name} reads {name}")
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                self._other_roots.append((scope, step.argval))
            elif step.opname == "STORE_ATTR":
                self._assigned.add(step.argval)
            elif step.opname == "IMPORT_NAME" and _package(step.argval) not in _TRACEABLE:
                self._object(f"{code.co_name} imports {step.argval}")
            elif step.argval == "getattr":
                self._object(f"{code.co_name} calls getattr")
        if code not in self._nested:  # whose variables last only as long as the update
            for function in gc.get_referrers(code):
                if isinstance(function, FunctionType):
                    self._other_roots += [(function, "__defaults__"), (function, "__kwdefaults__")]
                    self._other_roots += [(cell, "cell_contents") for cell in function.__closure__ or ()]
        self._follow_all()

    def _follow_all(self) -> None:
        seen: set[int] = set()
        self._follow(self._root, "the algorithm", seen)
        for owner, key in self._other_roots:
            self._entry(owner, key, seen)

    def _entry(self, owner: Any, key: Any, seen: set[int]) -> None:
        """`owner` is a dict, a class, a function or a cell."""
        get = owner.get if isinstance(owner, dict) else vars(owner).get if isinstance(owner, type) else None
        get = get or partial(getattr, owner)
        try:
            value = get(key)
        except ValueError:  # a cell that is still empty
            return
        if (id(owner), key) not in self._known:
            self._known.add((id(owner), key))
            self._getters.append(get)
            self._keys.append(key)
            self._values.append(value)
        self._follow(value, _name(key), seen)

    def _follow(self, value: Any, name: str, seen: set[int]) -> None:
        if isinstance(value, _CONSTANT) or id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, dict | list | set | deque | tuple | frozenset):
            self._add_container(value, name, seen)
        elif isinstance(value, MethodType | partial):
            parts = (value.__self__,) if isinstance(value, MethodType) else (value.func, value.args, value.keywords)
            for part in parts:
                self._follow(part, name, seen)
        elif isinstance(value, weakref.ref):
            self._follow(value(), name, seen)
        elif isinstance(value, ModuleType):
            for key in vars(value).keys() & self._users_names if _package(value.__name__) not in _TRACEABLE else ():
                self._entry(vars(value), key, seen)
        elif isinstance(value, type):
            self._add_class(value, seen)
        elif hasattr(value, "__dict__") and type(value).__name__ != "cython_function_or_method":
            self._add_object(value, seen)
        elif _package(type(value).__module__) not in ("torch", "typing", "types"):
            self._object(f"it uses {name}, a {type(value).__name__} that could change unseen")

    def _add_tensor(self, tensor: Tensor) -> None:
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor, tensor.detach().clone()
            if tensor.layout is torch.strided and tensor.numel():
                self._aliases.append((tensor, tensor.detach()))
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            self._object("a tensor has a hook")

    def _add_container(self, container: Any, name: str, seen: set[int]) -> None:
        view = container.values() if isinstance(container, dict) else container
        if len(view) > _MOST_ITEMS:
            return self._object(f"{name} is too large to watch")
        if not isinstance(container, tuple | frozenset) and (id(container), None) not in self._known:
            self._known.add((id(container), None))
            self._containers.append((view, list(view), name))
        for item in list(view):
            self._follow(item, name, seen)

    def _add_class(self, kind: type, seen: set[int]) -> None:
        for base in kind.__mro__:
            is_users = _package(base.__module__) not in _TRACEABLE | _LIBRARIES
            for key in vars(base).keys() & self._users_names if is_users else ():
                if not key.startswith("__"):
                    self._entry(base, key, seen)

    def _add_object(self, value: Any, seen: set[int]) -> None:
        own = vars(value)
        names = (own.keys() & self._names) | self._assigned
        if _package(type(value).__module__) not in _TRACEABLE or value is self._root:
            names |= self._users_names  # an attribute may yet be set over its class's
        if isinstance(value, nn.Module):
            names |= {"forward", *_HOOKS}
            if any(own[each] for each in _HOOKS):
                self._object(f"a {type(value).__name__} has a hook")
        for key in names - _NOT_FOLLOWED:
            if key in _HOOKS:  # the dicts themselves are never replaced
                self._add_container(own[key], key, seen)
            else:
                self._entry(own, key, seen)
        self._follow(type(value), "", seen)


def _name(key: object) -> str:
    return "state" if isinstance(key, Tensor) else str(key)


def _package(module: str) -> str:
    return module.partition(".")[0]
