"""A table of calls on memory that is laid out once. C runs through it, as many times as it is told."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from lightrl.fast.native import toolchain
from lightrl.fast.native.statements import Call
from lightrl.fast.native.views import View

_OUT_OF_RANGE = 1  # what a loop returns for an index that is


class CallInC(NamedTuple):
    library: Future[ctypes.CDLL]
    name: str
    arguments: Sequence[View | float]


class Calls:
    """Python has a turn only where torch is called. The first `run` waits for the compiler."""

    def __init__(self, calls: Sequence[CallInC | Call]) -> None:
        self.calls, self._runtime = calls, toolchain.build_runtime()

    @cached_property
    def _parts(self) -> list[Callable[[int], int]]:
        parts: list[Callable[[int], int]] = []
        for is_torchs, calls in groupby(self.calls, lambda each: isinstance(each, Call)):
            some: list[Any] = list(calls)
            parts += map(_by_torch, some) if is_torchs else [self._in_c(some)]
        return parts

    def run(self, times: int) -> bool:
        """Returns False if a call has asked to stop."""
        rounds, each_time = (1, times) if len(self._parts) == 1 else (times, 1)
        for _ in range(rounds):
            for part in self._parts:
                if ending := part(each_time):
                    if ending == _OUT_OF_RANGE:
                        raise IndexError("An index is out of range in a compiled graph. compile=False shows where.")
                    return False
        return True

    def _in_c(self, calls: Iterable[CallInC]) -> Callable[[int], int]:
        words = []
        for library, name, arguments in calls:
            function = ctypes.cast(library.result()[name], ctypes.c_void_p).value
            words += [struct.pack("qq", function, len(arguments)), *map(_packed, arguments)]
        run, size = self._runtime.result().run, sum(map(len, words))
        run.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
        table = ctypes.create_string_buffer(b"".join(words), size)
        return partial(run, table, ctypes.addressof(table) + size)


class Feeds:
    """Makes the calls by which each pass through a table gets inputs of its own, for up to `most` passes.

    Attributes:
        count: [1], the passes that are complete.
        tables: one for each `feed`, which copies a pass's row to its place.
    """

    def __init__(self, most: int) -> None:
        self._most, self._runtime, self.count = most, toolchain.build_runtime(), np.zeros(1, np.int64)
        self.tables, self._places = list[np.ndarray](), list[np.ndarray]()

    def feed(self, place: np.ndarray | Tensor) -> CallInC:
        self._places.append(array := np.asarray(place))
        self.tables.append(np.zeros((self._most, *array.shape), array.dtype))
        addresses = (each.ctypes.data for each in (array, self.tables[-1], self.count))
        return CallInC(self._runtime, "feed", [*addresses, array.nbytes])

    def stop_at_any(self, flags: Tensor) -> CallInC:
        return CallInC(self._runtime, "stop_at_any", [flags.data_ptr(), flags.nbytes])

    def end_pass(self) -> CallInC:
        return CallInC(self._runtime, "count", [self.count.ctypes.data])


def _packed(argument: View | float) -> bytes:
    if not isinstance(argument, View):
        return struct.pack("d" if isinstance(argument, float) else "q", argument)
    assert argument.buffer.storage is not None
    return struct.pack("q", argument.buffer.storage.data_ptr() + argument.span()[0])


def _by_torch(call: Call) -> Callable[[int], int]:
    def as_tensor(each: object) -> object:
        return each.tensor() if isinstance(each, View) else each

    if (with_grad := call.with_grad) is None:
        return lambda _: call.operation()
    parts = call.arguments, call.results
    (args, kwargs), places = tree_map(as_tensor, parts, is_leaf=lambda each: isinstance(each, View))

    def run(_: int) -> int:
        with torch.set_grad_enabled(with_grad):  # some keep what their backward pass needs only then
            results = call.operation(*args, **kwargs)
        for place, result in zip(places, [results] if type(results) is Tensor else tree_leaves(results), strict=False):
            if place is not None:
                place.copy_(result)
        return 0

    return run
