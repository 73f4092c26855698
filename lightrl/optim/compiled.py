"""Taking whole updates as compiled graphs, wherever that gives what the method's own Python would."""

from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import TypeVar, cast

import torch
from lightning import LightningModule
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.fast import compiling, graphs, switch
from lightrl.fast.graphs import Untraceable
from lightrl.fast.reads import Reads
from lightrl.optim.traced import Tracer
from lightrl.optim.updater import Learner
from lightrl.runtime import tracing
from lightrl.runtime.seeding import global_state, restore_globals

Result = TypeVar("Result")
_MOST_SIZES = 2  # of one step's batches: the full one, and what is left at the end of an epoch
_MOST_TRACES = 10  # of one step and size


class CompiledUpdates:
    """The first time that a step is asked for, it is traced twice, and compiled if both graphs agree and no Python
    value has changed. Tracing is undone, so a run takes the same updates wherever it is stopped and resumed.

    Attributes:
        changed: a value that the graphs depended on and that has changed. All updates are eager from then on.
    """

    def __init__(self, algorithm: Learner, say: Callable[[str], None], changed: str | None = None) -> None:
        self._algorithm, self._say, self.changed = algorithm, say, changed
        self._graphs: dict[tuple[MethodType, torch.Size], _Graph | None] = {}
        self._traces: Counter[tuple[MethodType, torch.Size]] = Counter()
        self._owners = {id(each) for each in cast(nn.Module, algorithm).modules() if type(each) is type(algorithm)}
        self._said: set[str] = set()

    def run(self, step: Callable[[TensorDict], Result], batch: TensorDict) -> Result:
        if self.changed or type(step) is not MethodType or id(step.__self__) not in self._owners:
            return step(batch)
        if type(batch) is not TensorDict or not switch.nothing_watches_all():
            return step(batch)
        graph = self._graph_for(step, batch)
        if graph is None or not graph.take(batch):
            return step(batch)
        for optimizer in graph.tracer.stepped.values():
            self._algorithm.updater.set_rates(self._algorithm, optimizer)
        return cast(Result, graph.run(batch))

    def _graph_for(self, step: MethodType, batch: TensorDict) -> "_Graph | None":
        key = step, batch.batch_size
        if key not in self._graphs:
            if sum(each == step for each, _ in self._graphs) >= _MOST_SIZES:
                return None
        elif (graph := self._graphs[key]) is None:
            return None
        elif name := graph.changed():
            self.changed = name
            self._say(f"Updates run eagerly from here on, because {name} has changed since they were compiled.")
            return None
        elif not graph.reads.has_new_names():
            return graph
        else:
            self.flush_records()
        self._traces[key] += 1
        self._graphs[key] = None
        try:
            if self._traces[key] > _MOST_TRACES:
                raise Untraceable("the objects that it uses keep gaining attributes")
            graph = self._graphs[key] = _compile(step, batch, self._say)
            self._algorithm.updater.compiled_steps += graph.tracer.findings
        except Exception as error:  # if the step itself is at fault, it will raise again
            first_line = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            reason = str(error) if isinstance(error, Untraceable) else f"tracing it failed ({first_line})"
            if reason not in self._said:
                self._say(f"The update runs eagerly, because {reason}.")
            self._said.add(reason)
        return self._graphs[key]

    def flush_records(self) -> None:
        for graph in filter(None, self._graphs.values()):
            for name, (total, count) in zip(graph.tracer.names, graph.tracer.totals.tolist(), strict=True):
                self._algorithm._records.add_total(name, total, int(count))
            graph.tracer.totals.zero_()


def _compile(step: MethodType, batch: TensorDict, say: Callable[[str], None]) -> "_Graph":
    batch = batch.apply(lambda leaf: leaf.clone(memory_format=torch.contiguous_format))
    generators = global_state()
    try:
        first, second = _Graph(step, batch.copy()), _Graph(step, batch.copy())
        if not first.agrees_with(second):
            raise Untraceable("two traces of it differ, so it depends on more than its tensors")
        second.build(say)
    finally:
        restore_globals(generators)
    return second


class _Graph:
    """One step, for batches of one layout. Making it traces the step, and undoes what that did."""

    def __init__(self, step: MethodType, batch: TensorDict) -> None:
        self._algorithm, self._frames = cast(Learner, step.__self__), -1
        self.reads, module = Reads(), cast(LightningModule, step.__self__)
        optimizers = self._algorithm.updater.optimizers(module)
        self.tracer = Tracer(module.device, optimizers, self._algorithm.now, self.reads.add_optimizer)
        self._keys, leaves = graphs.leaves_of(batch)
        self._layout = [(each.shape, each.dtype) if isinstance(each, Tensor) else None for each in leaves]
        stand_ins = {"updater": self.tracer, "_records": self.tracer, "now": self.tracer.now}
        with switch.fast_paths(False), self.reads.watching(step, stand_ins), tracing.traced_by(self.tracer.drawn):
            self._graph, self._inputs = graphs.record(lambda: self._outputs(step, batch))
        self.reads.snapshot.add("an optimiser", self._algorithm.updater.optimizers, module, optimizers, rare=True)
        places = {id(each): place for place, each in enumerate(self._inputs)}
        self._from_batch = [(places[id(each)], index) for index, each in enumerate(leaves) if id(each) in places]
        self._draws = [(places.get(id(each)), each, draw) for each, draw in self.tracer.draws]
        self._scalars = [
            (each.numpy().fill if each.is_cpu else each.fill_, value) for each, value in self.tracer.scalars.values()
        ]

    def _outputs(self, step: MethodType, batch: TensorDict) -> list[Tensor]:
        """What the step adds to the batch, and then what it returns."""
        given = dict(batch.items(True, True))
        result = step(batch)
        self.tracer.finish()
        if not (result is None or isinstance(result, Tensor)):
            raise Untraceable(f"it returns a {type(result).__name__}")
        added = {key: each for key, each in batch.items(True, True) if each is not given.get(key)}
        self._added, self._has_result = list(added), result is not None
        last = torch.zeros((), device=self.tracer.device) if result is None else result
        return [each.detach().clone() for each in (*added.values(), last)]

    def agrees_with(self, other: "_Graph") -> bool:
        """In its operations, and in any tensors that Python made from numbers."""
        if self._graph.code != other._graph.code:
            return False
        varying = {id(each) for each in (*self.tracer.written, *(drawn for drawn, _ in self.tracer.draws))}
        pairs = zip(self._inputs, other._inputs, strict=True)
        return all(ours is theirs or id(ours) in varying or torch.equal(ours, theirs) for ours, theirs in pairs)

    def build(self, say: Callable[[str], None]) -> None:
        fresh = [each[0] for each in self._from_batch] + [each[0] for each in self._draws if each[0] is not None]
        try:
            self._call = compiling.compile_graph(self._graph, self._inputs, fresh, self.tracer.device, say)
        finally:
            if self.tracer.device.type == "cuda":  # whose capture runs the graph
                self.reads.snapshot.undo()
        self.reads.snapshot.undo_steps.clear()
        del self._graph
        for tensor in self.tracer.written:
            tensor.zero_()

    def changed(self) -> str | None:
        """Code and the layout of the networks take longest to compare, so that is done once a batch."""
        is_new_batch, self._frames = self._algorithm.clock.frames != self._frames, self._algorithm.clock.frames
        return self.reads.snapshot.changed(rare_too=is_new_batch)

    def take(self, batch: TensorDict) -> bool:
        """Makes the batch's tensors its inputs, unless they are laid out otherwise than it was traced for."""
        keys, leaves = graphs.leaves_of(batch)
        if keys != self._keys:
            return False
        for place, index in self._from_batch:
            leaf = leaves[index]
            if not isinstance(leaf, Tensor) or (leaf.shape, leaf.dtype) != self._layout[index]:
                return False
            self._inputs[place] = leaf.contiguous()
        return True

    def run(self, batch: TensorDict) -> Tensor | None:
        for put, value in self._scalars:
            put(value())
        for place, like, draw in self._draws:
            drawn = draw(like)
            if place is not None:
                self._inputs[place] = drawn
        outputs = self._call(self._inputs)
        self._algorithm.clock.updates += 0 in self.tracer.stepped
        for key, values in zip(self._added, outputs, strict=False):
            batch.set(key, values)
        return outputs[-1] if self._has_result else None
