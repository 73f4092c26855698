"""A graph as a table of calls on memory that is laid out once. C runs through it, as many times as it is told."""

import ctypes
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map

from lightrl.fast.native import toolchain
from lightrl.fast.native.fusing import Loop, Step, fuse
from lightrl.fast.native.loops import LoopWriter
from lightrl.fast.native.statements import Call, Product, statements_of, without_unused
from lightrl.fast.native.views import Buffer, View

_FILE_SIZE = 16_000  # characters, so that the cores share the building
_Entry = tuple[str, list[View | float]]  # a function's name, and its arguments


class Program:
    """Making it starts the compiler. It is waited for at the first `run`.

    Attributes:
        outputs: the graph's, which each run overwrites.
    """

    def __init__(self, graph: fx.Graph) -> None:
        outputs: list[View] = graph.output_node().meta["results"]
        for view in outputs:
            view.buffer.storage = torch.UntypedStorage(view.buffer.size)
        self.outputs = [view.tensor() for view in outputs]
        steps = fuse(without_unused(list(statements_of(graph))))
        private, bodies = _private_buffers(steps), dict[str, str]()
        self._entries: list[_Entry | Call] = []
        for step in steps:
            if isinstance(step, Loop):
                written = LoopWriter(step, private)
                self._entries.append((bodies.setdefault(written.body, f"loop{len(bodies)}"), written.arguments))
            else:
                self._entries.append(_product(step) if isinstance(step, Product) else step)
        self._libraries = dict.fromkeys(("run", "product"), toolchain.build(_text_of("runtime.c")))
        for names, source in _files(bodies):  # a fused multiply-add would round otherwise than torch's two operations
            self._libraries |= dict.fromkeys(names, toolchain.build(source, "-ffp-contract=off"))
        _lend_memory([each.writes() if isinstance(each, Call) else each[1] for each in self._entries])

    @cached_property
    def parts(self) -> list[Callable[[int], object]]:
        parts: list[Callable[[int], object]] = []
        for is_torchs, entries in groupby(self._entries, lambda each: isinstance(each, Call)):
            parts += map(_by_torch, entries) if is_torchs else [self._in_c(entries)]  # type: ignore[arg-type]
        return parts

    def run(self, times: int = 1) -> None:
        rounds, each_time = (1, times) if len(self.parts) == 1 else (times, 1)
        for _ in range(rounds):
            for part in self.parts:
                if part(each_time):
                    raise IndexError("An index is out of range in a compiled graph. compile=False shows where.")

    def _in_c(self, entries: Iterable[_Entry]) -> Callable[[int], object]:
        words = []
        for name, arguments in entries:
            function = ctypes.cast(self._libraries[name].result()[name], ctypes.c_void_p).value
            words += [struct.pack("qq", function, len(arguments)), *map(_packed, arguments)]
        run, size = self._libraries["run"].result().run, sum(map(len, words))
        run.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64
        table = ctypes.create_string_buffer(b"".join(words), size)
        return partial(run, table, ctypes.addressof(table) + size)


def _packed(argument: View | float) -> bytes:
    if not isinstance(argument, View):
        return struct.pack("d" if isinstance(argument, float) else "q", argument)
    assert argument.buffer.storage is not None
    return struct.pack("q", argument.buffer.storage.data_ptr() + argument.span()[0])


def _product(product: Product) -> _Entry:
    batch, rows, columns = (1, *product.target.shape)[-3:]
    matrices = [each for view in product for each in (view, *(0, *view.strides)[-3:])]
    return "product", [*matrices, batch, rows, columns, product.left.shape[-1]]


def _by_torch(call: Call) -> Callable[[int], object]:
    def as_tensor(each: object) -> object:
        return each.tensor() if isinstance(each, View) else each

    parts = call.arguments, call.results
    (args, kwargs), places = tree_map(as_tensor, parts, is_leaf=lambda each: isinstance(each, View))

    def run(_: int) -> None:
        with torch.set_grad_enabled(call.with_grad):  # some keep what their backward pass needs only then
            results = call.operation(*args, **kwargs)
        for place, result in zip(places, [results] if type(results) is Tensor else tree_leaves(results), strict=False):
            if place is not None:
                place.copy_(result)

    return run


def _private_buffers(steps: list[Step]) -> set[Buffer]:
    users = Counter(buffer for step in steps for buffer in {view.buffer for view in (*step.reads(), *step.writes())})
    return {buffer for buffer, count in users.items() if count == 1 and buffer.storage is None}


def _lend_memory(arguments: list[list[View | float]] | list[list[View]]) -> None:
    """Takes those of each call. A buffer gives its memory back after its last, so most of it stays in the cache."""
    used = [dict.fromkeys(view.buffer for view in each if isinstance(view, View)) for each in arguments]
    last_use = {buffer: place for place, buffers in enumerate(used) for buffer in buffers if buffer.storage is None}
    free = defaultdict(list)
    for place, buffers in enumerate(used):
        for buffer in buffers:
            if buffer.storage is None:
                buffer.storage = free[buffer.size].pop() if free[buffer.size] else torch.UntypedStorage(buffer.size)
        for buffer in buffers:
            if last_use.get(buffer) == place:
                free[buffer.size].append(buffer.storage)


def _files(names_by_body: dict[str, str]) -> Iterator[tuple[list[str], str]]:
    names, source = [], ""
    for count, (body, name) in enumerate(names_by_body.items(), 1):
        names.append(name)
        source += f"\nint {name}(const Argument *given) {{\n{body}\n}}\n"
        if len(source) > _FILE_SIZE or count == len(names_by_body):
            yield names, _text_of("prelude.h") + source
            names, source = [], ""


def _text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
