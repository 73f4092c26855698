"""A method as a graph: a pure function of the tensors that it finds and of its noise, with a guard on all else."""

import traceback
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightrl.config import origins
from lightrl.errors import Untraceable
from lightrl.fast import compiling, graphs, switch
from lightrl.fast.reads import Reads
from lightrl.runtime import tracing
from lightrl.runtime.seeding import global_state, restore_globals


class Trace:
    """Making it records the subclass's `_function`, and undoes what that did. A `run` repeats it `times` times.

    Attributes:
        reads: the Python values that it depends on.
        scratch: inputs of the graph that the trace has made for itself. They start at zero.
    """

    def __init__(self, device: torch.device, times: int) -> None:
        self.device, self.times, self.reads, self.scratch = device, times, Reads(), list[Tensor]()
        self._draws: list[tuple[tracing.Sampler, Tensor]] = []
        self._checked: tuple[int, int] | None = None
        self.time = self.zeros(1, dtype=torch.int64)

    def _record(self, root: Any, stand_ins: dict[str, object]) -> None:
        """Whatever can be reached from the `root` is watched."""

        def once() -> list[Tensor]:
            outputs = [each.detach().clone() for each in self._function()]
            self.time.add_(1).remainder_(self.times)
            return outputs

        with switch.fast_paths(False), self.reads.watching(root, stand_ins), tracing.traced_by(self._drawn):
            self._graph, self.inputs = graphs.record(once, self.device)

    def _function(self) -> list[Tensor]:
        raise NotImplementedError

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        with graphs.unrecorded():
            self.scratch.append(torch.zeros(shape, dtype=dtype, device=self.device))
        return self.scratch[-1]

    def row_of(self, table: Tensor) -> Tensor:
        """That of the present time, from [times, ...]."""
        return table.index_select(0, self.time)[0]

    def _drawn(self, sampler: tracing.Sampler, like: Tensor) -> Tensor:
        self._draws.append((sampler, self.zeros(self.times, *like.shape, dtype=like.dtype)))
        return self.row_of(self._draws[-1][1])

    @classmethod
    def compiled(cls, *arguments: Any) -> Self:
        """It is traced twice, and refused unless both agree. The compiler may go on in the background."""
        generators = global_state()
        try:
            first, second = cls(*arguments), cls(*arguments)
            if not second._agrees_with(first):
                raise Untraceable("two traces of it differ, so it depends on more than its tensors")
            second._build()
        finally:
            restore_globals(generators)
        return second

    def _agrees_with(self, other: Self) -> bool:
        """In its operations, and in any tensors that Python made from numbers."""
        if graphs.outline(self._graph) != graphs.outline(other._graph):
            return False
        own, pairs = set(map(id, self.scratch)), zip(self.inputs, other.inputs, strict=True)
        return all(ours is theirs or id(ours) in own or torch.equal(ours, theirs) for ours, theirs in pairs)

    def _build(self) -> None:
        try:
            self.runnable = self._compile(self._graph, self.inputs, self.device)
        finally:
            if self.device.type == "cuda":  # whose capture runs the graph
                self.reads.snapshot.undo()
        self.reads.snapshot.undo_steps.clear()
        del self._graph
        for tensor in self.scratch:
            tensor.zero_()

    def _compile(self, *graph: Any) -> compiling.Runnable:
        return compiling.compile_graph(*graph)

    def is_sealed(self) -> bool:
        """Whether only lightrl's own code has run since it was last found to be up to date."""
        return self._checked is not None and self._checked == switch.state.seal

    def is_outdated(self, *, rare_too: bool = True) -> str | bool:
        """The name of a value that has changed, or True if a name that was absent may be there now."""
        seal, checked = switch.state.seal, self._checked
        self._checked = seal
        if seal is not None and checked is not None:
            rare_too = seal[0] != checked[0]
        return self.reads.snapshot.changed(rare_too=rare_too) or self.reads.has_new_names()

    def run(self) -> None:
        """With the same noise as the function would draw by itself."""
        if self._draws and self.draws_at_once:
            for table, drawn in zip(self.noise_tables, self.noise_for(1), strict=True):
                table[...] = drawn[0]
        elif self._draws:
            for time in range(self.times):
                for sampler, noise in self._draws:
                    noise[time] = sampler(noise[time])
        self.runnable.run(self.times)

    @cached_property
    def draws_at_once(self) -> bool:
        """On a CPU, numbers of one kind are the same however many are drawn together."""
        return self.device.type == "cpu" and len({(sampler, table.dtype) for sampler, table in self._draws}) <= 1

    @cached_property
    def noise_tables(self) -> list[np.ndarray]:
        """[times, size] for each draw, on the graph's own memory."""
        return [table.flatten(1).numpy() if table.ndim > 1 else table[:, None].numpy() for _, table in self._draws]

    def noise_for(self, runs: int) -> list[np.ndarray]:
        """[runs, times, size] for each draw, given that it `draws_at_once`."""
        if not self._draws:
            return []
        (sampler, like), edges = self._draws[0], [0, *accumulate(each.shape[1] for each in self.noise_tables)]
        drawn = sampler(like.new_empty(runs, self.times, edges[-1])).numpy()
        return [drawn[..., start:end] for start, end in pairwise(edges)]


def setter(tensor: Tensor) -> Callable[[Any], object]:
    """What writes a number or an array to it. On a CPU NumPy does that in a tenth of torch's time."""
    if tensor.is_cpu:
        return partial(tensor.numpy().__setitem__, ...)
    return lambda value: tensor.fill_(value) if isinstance(value, int | float) else tensor.copy_(torch.as_tensor(value))


def reason_for(error: Exception) -> str:
    """Why something could not be compiled, to follow the word "because"."""
    first_line = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    reason = str(error) if isinstance(error, Untraceable) else f"tracing it failed ({first_line})"
    places = [(Path(each.filename), each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    own = [f" ({file.name}, line {line})" for file, line in places if file.is_file() and origins.is_own_file(file)]
    return reason + "".join(own[-1:])
