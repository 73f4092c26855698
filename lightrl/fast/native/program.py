"""From a graph to its calls: the loops that are built for it, and the memory that they work on."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from lightrl.fast.native import toolchain
from lightrl.fast.native.calls import CallInC, Calls
from lightrl.fast.native.fusing import Loop, Step, fuse
from lightrl.fast.native.loops import LoopWriter
from lightrl.fast.native.statements import Call, Product, statements_of, without_unused
from lightrl.fast.native.views import Buffer, View

_FILE_SIZE = 16_000  # characters, so that the cores share the building


class Program(Calls):
    """Making it starts the compiler.

    Attributes:
        outputs: the graph's, which each run overwrites.
    """

    def __init__(self, graph: fx.Graph) -> None:
        outputs: list[View] = graph.output_node().meta["results"]
        for view in outputs:
            view.buffer.storage = torch.UntypedStorage(view.buffer.size)
        self.outputs = [view.tensor() for view in outputs]
        steps = fuse(without_unused(list(statements_of(graph))))
        private = _private_buffers(steps)
        loops = {step: LoopWriter(step, private) for step in steps if isinstance(step, Loop)}
        functions = dict(_built(list(dict.fromkeys(each.body for each in loops.values()))))
        runtime, calls = toolchain.build_runtime(), list[CallInC | Call]()
        for step in steps:
            if isinstance(step, Loop):
                calls.append(functions[loops[step].body]._replace(arguments=loops[step].arguments))
            else:
                calls.append(CallInC(runtime, "product", _arguments_of(step)) if isinstance(step, Product) else step)
        _lend_memory([each.writes() if isinstance(each, Call) else each.arguments for each in calls])
        super().__init__(calls)


def _built(bodies: list[str]) -> Iterator[tuple[str, CallInC]]:
    """Each with its function. A fused multiply-add would round otherwise than torch's two operations."""
    while bodies:
        some, source = list[str](), toolchain.text_of("prelude.h")
        while bodies and sum(map(len, some)) < _FILE_SIZE:
            source += f"\nint loop{len(some)}(const Argument *given) {{\n{bodies[-1]}\n}}\n"
            some.append(bodies.pop())
        library = toolchain.build(source, "-ffp-contract=off")
        yield from ((body, CallInC(library, f"loop{number}", ())) for number, body in enumerate(some))


def _arguments_of(product: Product) -> list[View | float]:
    batch, rows, columns = (1, *product.target.shape)[-3:]
    matrices: list[Any] = [each for view in product for each in (view, *(0, *view.strides)[-3:])]
    return [*matrices, batch, rows, columns, product.left.shape[-1]]


def _private_buffers(steps: list[Step]) -> set[Buffer]:
    users = Counter(buffer for step in steps for buffer in {view.buffer for view in (*step.reads(), *step.writes())})
    return {buffer for buffer, count in users.items() if count == 1 and buffer.storage is None}


def _lend_memory(arguments: list[Sequence[View | float]]) -> None:
    """Takes those of each call. A buffer gives its memory back after its last, so most of it stays in the cache."""
    used = [dict.fromkeys(view.buffer for view in each if isinstance(view, View)) for each in arguments]
    last_use = {buffer: place for place, buffers in enumerate(used) for buffer in buffers if buffer.storage is None}
    free: dict[int, list[torch.UntypedStorage | None]] = defaultdict(list)
    for place, buffers in enumerate(used):
        for buffer in buffers:
            if buffer.storage is None:
                buffer.storage = free[buffer.size].pop() if free[buffer.size] else torch.UntypedStorage(buffer.size)
        for buffer in buffers:
            if last_use.get(buffer) == place:
                free[buffer.size].append(buffer.storage)
