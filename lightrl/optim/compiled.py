"""Taking whole updates as compiled graphs, wherever that gives what the method's own Python would."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, cast

import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.fast import compiling, graphs, switch, updates
from lightrl.fast.graphs import Untraceable
from lightrl.fast.guard import Guard
from lightrl.optim.metrics import MetricAccumulator
from lightrl.optim.traced import Tracer
from lightrl.optim.updater import CheckedStep, Updater
from lightrl.runtime import tracing
from lightrl.runtime.seeding import global_state, restore_globals

Step = Callable[[TensorDict], Any]
_MOST_SIZES = 2  # of one step's batches: the full one, and what is left at the end of an epoch


class CompiledUpdates:
    """The first time that a step is asked for, it is run eagerly and watched. If it only works on tensors, that run is
    undone and the step is traced and compiled. So a run takes the same updates wherever it is stopped and resumed.

    Attributes:
        changed: a value that the graphs depended on and that has changed. All updates are eager from then on.
    """

    def __init__(self, algorithm: Any, say: Callable[[str], None], changed: str | None = None) -> None:
        self._algorithm, self._say, self.changed = algorithm, say, changed
        self._graphs: dict[Any, _Graph | None] = {}
        self._owners = [each for each in algorithm.modules() if type(each) is type(algorithm)]  # a team's members too
        self._said: set[str] = set()
        # A shipped method changes nothing between the updates of a batch, so one look a batch is enough.
        self._is_stock = type(algorithm).__module__.startswith("lightrl.")
        self._guarded: set[_Graph] = set()

    def run(self, step: Step, batch: TensorDict) -> Any:
        is_own_method = type(step) is MethodType and any(step.__self__ is each for each in self._owners)
        if self.changed or not (is_own_method and type(batch) is TensorDict and switch.nothing_watches_all()):
            return step(batch)
        if (key := (step, batch.batch_size)) not in self._graphs:
            if sum(each[0] == step for each in self._graphs) < _MOST_SIZES:
                return self._first_time(key, step, batch)
            self._graphs[key] = None
        if (graph := self._graphs[key]) is None or not graph.take(batch):
            return step(batch)
        if graph not in self._guarded:
            if name := graph.guard.changed():
                self.changed = name
                self._say(f"Updates run eagerly from here on, because {name} has changed since they were compiled.")
                return step(batch)
            if self._is_stock:
                self._guarded.add(graph)
        for optimizer in graph.optimizers:
            self._algorithm.updater.set_rates(self._algorithm, optimizer)
        return graph.run(batch)

    def _first_time(self, key: Any, step: Step, batch: TensorDict) -> Any:
        algorithm: Any = cast(MethodType, step).__self__
        tried, records = _copy_of(batch), MetricAccumulator()
        unwatched = [type(algorithm).now, Updater.set_rates, MetricAccumulator.add, Updater.move]
        guard, before = Guard(algorithm, [each.__code__ for each in unwatched]), _Snapshot(algorithm)
        with switch.fast_paths(False), _recording_to(algorithm, records):
            result = guard.watch(lambda: step(tried))
        before.tensors |= guard.tensors
        after = _Snapshot(algorithm, [tensor for tensor, _ in guard.tensors.values()])
        try:
            if guard.objection:
                raise Untraceable(guard.objection)
            graph = self._graphs[key] = _Graph(algorithm, step, _copy_of(batch), guard, self._say)
        except Exception as error:  # whatever cannot be compiled has just been seen to work as it is
            reason = str(error) if isinstance(error, Untraceable) else f"tracing it failed ({_first_line(error)})"
            if reason not in self._said:
                self._say(f"The update runs eagerly, because {reason}.")
            self._said.add(reason)
            self._graphs[key] = None
            after.restore()
            for name, (total, count) in records.take().items():
                algorithm._records.add_total(name, total, count)
            batch.update(tried)
            return result
        before.restore()
        for parameter in algorithm.parameters():
            parameter.grad = None
        graph.take(batch)
        return graph.run(batch)  # the eager run has set the rates

    def steps_to_check(self) -> list[CheckedStep]:
        """At the end of a batch."""
        self._guarded.clear()
        return [step for graph in self._graphs.values() if graph is not None for step in graph.steps_to_check()]

    def flush_records(self) -> None:
        for graph in filter(None, self._graphs.values()):
            for name, (total, count) in zip(graph.tracer.names, graph.tracer.totals.tolist(), strict=True):
                self._algorithm._records.add_total(name, total, int(count))
            graph.tracer.totals.zero_()


class _Graph:
    """One step, for batches of one layout."""

    def __init__(self, algorithm: Any, step: Step, batch: TensorDict, guard: Guard, say: Callable[[str], None]) -> None:
        self.guard, self.tracer, self._clock = guard, Tracer(algorithm.device), algorithm.clock
        self._keys, leaves = _flattened(batch)
        self._layout = [(each.shape, each.dtype) if isinstance(each, Tensor) else None for each in leaves]
        given = dict(batch.items(True, True))

        def update() -> list[Tensor]:
            result = step(batch)
            self.tracer.finish()
            if not (result is None or isinstance(result, Tensor)):
                raise Untraceable(f"it returns a {type(result).__name__}")
            added = {key: each for key, each in batch.items(True, True) if each is not given.get(key)}
            self._added, self._has_result = list(added), result is not None
            outputs: list[Any] = [each for each in (*added.values(), result) if each is not None]
            outputs = outputs or [torch.zeros((), device=algorithm.device)]
            return [each.detach().clone() for each in outputs]

        with switch.fast_paths(False), _recording_to(algorithm, self.tracer), tracing.traced_by(self.tracer):
            graph, self._inputs = graphs.record(update)
        places = {id(each): place for place, each in enumerate(self._inputs)}
        self._from_batch = [(places[id(each)], index) for index, each in enumerate(leaves) if id(each) in places]
        self._draws = [(places.get(id(each)), each, draw) for each, draw in self.tracer.draws]
        self._scalars = [(_setter(tensor), value) for tensor, value in self.tracer.scalars.values()]
        self.optimizers = [algorithm.all_optimizers()[index] for index in self.tracer.optimizers]
        for optimizer in self.optimizers:
            guard.hold(vars(optimizer), updates.HOOKS)
            guard.hold_state(optimizer)
            for group in optimizer.param_groups:
                guard.hold(group, group.keys() & {"params", "betas", "alpha", "eps", "weight_decay"})
        guard.settle()
        if name := guard.changed():
            raise Untraceable(f"it changes {name}")
        guard.forget_copies()
        fresh = [each[0] for each in self._from_batch] + [each[0] for each in self._draws if each[0] is not None]
        self._call = compiling.compile_graph(graph, self._inputs, fresh, algorithm.device, say)
        for tensor in (self.tracer.totals, *(kept for *_, kept in self.tracer.findings)):
            tensor.zero_()
        self._on_host = [kept.numpy() for *_, kept in self.tracer.findings if kept.is_cpu]

    def take(self, batch: TensorDict) -> bool:
        """Makes the batch's tensors its inputs, unless they are laid out otherwise than it was traced for."""
        keys, leaves = _flattened(batch)
        if keys != self._keys:
            return False
        for place, index in self._from_batch:
            if not isinstance(leaf := leaves[index], Tensor) or (leaf.shape, leaf.dtype) != self._layout[index]:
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
        self._clock.updates += 0 in self.tracer.optimizers
        for key, values in zip(self._added, outputs, strict=False):
            batch.set(key, values)
        return outputs[-1] if self._has_result else None

    def steps_to_check(self) -> list[CheckedStep]:
        if self._on_host and all(math.isfinite(each[0]) for each in self._on_host):
            return []
        return [
            CheckedStep(kept[0].isfinite(), dict(zip(names, kept[1:], strict=False)), weights, kept[1 + len(names) :])
            for names, weights, kept in self.tracer.findings
        ]


class _Snapshot:
    """All that an update of tensors alone can change."""

    def __init__(self, algorithm: Any, others: list[Tensor] | None = None) -> None:
        self._algorithm, self._generators, self._updates = algorithm, global_state(), algorithm.clock.updates
        tensors = [*algorithm.parameters(), *algorithm.buffers(), *self._states(), *(others or ())]
        self.tensors = {id(each): (each, each.detach().clone()) for each in tensors}

    def _states(self) -> list[Tensor]:
        states = [state for optimizer in self._algorithm.all_optimizers() for state in optimizer.state.values()]
        return [each for state in states for each in state.values() if isinstance(each, Tensor)]

    @torch.no_grad()
    def restore(self) -> None:
        for tensor in self._states():  # an optimiser makes its state on its first step
            tensor.zero_()
        for tensor, copy in self.tensors.values():
            if not torch.equal(tensor, copy):  # an expanded tensor cannot be written to
                tensor.copy_(copy)
        restore_globals(self._generators)
        self._algorithm.clock.updates = self._updates


@contextmanager
def _recording_to(algorithm: Any, records: Any) -> Iterator[None]:
    before, algorithm._records = algorithm._records, records
    try:
        yield
    finally:
        algorithm._records = before


def _setter(scalar: Tensor) -> Callable[[float], Any]:
    return scalar.numpy().fill if scalar.is_cpu else scalar.fill_


def _copy_of(batch: TensorDict) -> TensorDict:
    return batch.apply(lambda leaf: leaf.clone(memory_format=torch.contiguous_format))


def _flattened(batch: TensorDict) -> tuple[list[Any], list[Any]]:
    keys: list[Any] = []
    leaves: list[Any] = []
    graphs.leaves_of(batch, keys, leaves)
    return keys, leaves


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
