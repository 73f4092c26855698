"""Values that a graph has frozen, kept to compare with what they are now."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter, call
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightrl.errors import Untraceable

Container = dict | list | set | deque
_LARGEST_ARRAY = 2**16  # bytes
_HOOKS_OF = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class Snapshot:
    """Attributes:
    hooks: dicts of hooks that must stay empty.
    undo_steps: what puts back the values and the contents of the tensors, last first.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self._getters: list[Callable[[Any], object]] = []
        self._keys: list[object] = []
        self._values: list[object] = []
        self._often = 0  # so many come first, and the rare ones follow
        self.hooks: list[object] = []
        self.undo_steps: list[Callable[[], object]] = []
        self.add("a hook", any, self.hooks, False)

    def add(self, name: str, get: Callable[[Any], object], key: object, value: object, *, rare: bool = False) -> None:
        """`get(key)` must go on giving this value. The name follows the words "it changes"."""
        place = len(self._names) if rare else self._often
        self._often += not rare
        self._names.insert(place, name)
        self._getters.insert(place, get)
        self._keys.insert(place, key)
        self._values.insert(place, _frozen(value))

    def add_tensor(self, tensor: Tensor) -> None:
        """Its contents are an input of the graph, and may change."""
        if any(_HOOKS_OF(tensor)):
            raise Untraceable("a tensor has a hook")
        if isinstance(tensor, nn.Parameter):
            self.add("which parameters take gradients", attrgetter("requires_grad"), tensor, tensor.requires_grad)
            self.add("a hook", _HOOKS_OF, tensor, _HOOKS_OF(tensor), rare=True)
        if tensor.layout is torch.strided:
            self.add("the data of a tensor", Tensor.data_ptr, tensor, tensor.data_ptr())
            self.undo_steps.append(partial(_write_back, tensor, tensor.detach(), tensor.detach().clone()))

    def add_array(self, name: str, array: np.ndarray) -> None:
        if array.dtype.hasobject or array.nbytes > _LARGEST_ARRAY:
            raise Untraceable(f"{name} is too large to watch")
        self.add(name, np.ndarray.tobytes, array, array.tobytes())
        if array.flags.writeable:
            self.undo_steps.append(partial(np.copyto, array, array.copy()))

    def has(self, name: str) -> bool:
        return name in self._names

    def changed(self, *, rare_too: bool = True) -> str | None:
        """The name of a value that is no longer what it was. Every update asks, so the usual answer takes no loop."""
        count = None if rare_too else self._often
        with suppress(Exception):  # as from comparing two tensors
            if self._values[:count] == list(map(call, self._getters[:count], self._keys)):
                return None
        for name, get, key, value in zip(self._names, self._getters, self._keys, self._values, strict=True):
            with suppress(Exception):
                if [value] == [get(key)]:  # in a list, a thing equals itself
                    continue
            return name
        return None

    def undo(self) -> None:
        for step in reversed(self.undo_steps):
            step()


class _Same:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return other is self.tensor


def _frozen(value: object) -> object:
    """What equals the value for as long as it is unchanged."""
    if isinstance(value, dict):
        return {key: _frozen(each) for key, each in value.items()}
    for kind in (list, tuple, deque):
        if isinstance(value, kind):
            return kind(map(_frozen, value))
    if isinstance(value, Tensor) and value.numel() == 1:  # another with the same number would pass for it
        return _Same(value)
    return set(value) if isinstance(value, set) else value


def refill(container: Container, contents: Container) -> None:
    fill = container.extend if isinstance(container, list | deque) else container.update
    container.clear()
    fill(contents)


def _write_back(tensor: Tensor, data: Tensor, copy: Tensor) -> None:
    if tensor.data_ptr() != data.data_ptr():
        tensor.data = data
    if not torch.equal(data, copy):  # an expanded tensor cannot be written to
        data.copy_(copy)
