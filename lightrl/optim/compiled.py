"""Taking whole updates as compiled graphs, wherever that gives what the method's own Python would."""

from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

import torch
from lightning import LightningModule
from tensordict import TensorDict
from torch import Tensor, nn

from lightrl.aliases import StateDict
from lightrl.errors import Untraceable
from lightrl.fast import graphs, switch, updates
from lightrl.fast.batches import Minibatches, batches_of
from lightrl.fast.traces import Trace, reason_for, setter
from lightrl.optim.traced import Tracer
from lightrl.optim.updater import Learner

_MOST_SIZES = 2  # of one step's batches: the full one, and what is left at the end of an epoch
_MOST_TRACES = 10  # of one step and size
_Key = tuple[MethodType, object, object]  # with the size of its batch, and that of its table of rows


class CompiledUpdates:
    """A step is compiled the first time that it is asked for. Tracing is undone, so a run takes the same updates
    wherever it is stopped and resumed.

    Args:
        start: the frame from which graphs are used. Until then the compiler works in the background.

    Attributes:
        changed: a value that the graphs depended on and that has changed. All updates are eager from then on.
        is_eager_around: the same for the work around updates alone.
        refused: why some update stays eager.
    """

    def __init__(self, algorithm: Learner, say: Callable[[str], None], start: int) -> None:
        self._algorithm, self._say, self._start = algorithm, say, start
        self.changed: str | None = None
        self.is_eager_around = False
        self._graphs: dict[_Key, StepGraph | None] = {}
        self._traces: Counter[_Key] = Counter()
        self._owners = {id(each) for each in cast(nn.Module, algorithm).modules() if type(each) is type(algorithm)}
        self.refused: set[str] = set()

    def find(self, step: Any, batch: Any, rows: Any = None, *, is_update: bool = True) -> "StepGraph | None":
        """The graph that is ready to run for this batch, if any.

        Args:
            rows: an [updates, size] table. The graph then takes a step on the rows of the batch that each line names.
            is_update: false for the work around updates, which may stay eager without a word.
        """
        key = step, getattr(batch, "batch_size", None), None if rows is None else rows.shape
        graph = self._graphs.get(key) if type(step) is MethodType else None
        if self.changed or (self.is_eager_around and not is_update):
            return None
        if not (switch.state.seal or switch.nothing_watches_all()):
            return None
        if graph is not None and not graph.is_sealed() and (news := graph.has_news()):
            if news is not True and not is_update:
                self.is_eager_around = True
                return None
            if news is not True:
                self.changed = str(news)
                self._say(f"Updates run eagerly from here on, because {news} has changed since they were compiled.")
                return None
            self.flush_records()
            del self._graphs[key]
            graph = None
        if graph is None and self._is_worth_a_trace(key, batch):
            graph = self._compile(key, batch, rows, is_update)
        if graph is None or self._algorithm.clock.frames < self._start:
            return None
        if not graph.is_built:
            try:
                graph.finish_building()
            except Exception as error:
                self._refuse(key, error, is_update)
                return None
        return graph if graph.take(batch, rows) else None

    def sealed(self, step: MethodType, batch: object) -> "StepGraph | None":
        """The graph that works on this very batch, if it has just run and nothing can have changed since."""
        found = (graph for (own, *_), graph in self._graphs.items() if graph and own == step and graph.batch is batch)
        return next((graph for graph in found if graph.is_built and graph.is_sealed()), None)

    def run_tables(self, step: Any, batches: Minibatches) -> None:
        """Takes the steps of each table in one call. A step that stays eager may end them by returning True."""
        for table in batches.tables:
            for rows in table[:, None] if self._algorithm.updater.schedulers else (table,):  # they move at each update
                if (graph := self.find(step, batches.source, rows)) is not None:
                    graph.step()
                    continue
                switch.break_seal()
                if any(step(batch) is True for batch in batches_of(batches.source, rows)):
                    return

    def _is_worth_a_trace(self, key: _Key, batch: object) -> bool:
        step, _, rows = key
        if type(step) is not MethodType or id(step.__self__) not in self._owners or key in self._graphs:
            return False
        others = [each for each in self._graphs if each[0] == step and (each[2] is None) == (rows is None)]
        return len(others) < _MOST_SIZES and (type(batch) is TensorDict or rows is not None)

    def _compile(self, key: _Key, batch: Any, rows: Any, is_update: bool) -> "StepGraph | None":
        self._traces[key] += 1
        try:
            if self._traces[key] > _MOST_TRACES:
                raise Untraceable("the objects that it uses keep gaining attributes")
            if type(batch) is TensorDict and not (batch.is_locked and switch.state.seal and not is_update):
                batch = batch.apply(lambda leaf: leaf.clone(memory_format=torch.contiguous_format))
            graph = self._graphs[key] = StepGraph.compiled(key[0], batch, rows)
        except Exception as error:  # if the step itself is at fault, it will raise again
            self._refuse(key, error, is_update)
            return None
        self._algorithm.updater.compiled_steps += graph.tracer.findings
        return graph

    def _refuse(self, key: _Key, error: Exception, is_update: bool) -> None:
        self._graphs[key] = None
        if is_update and (reason := reason_for(error)) not in self.refused:
            self._say(f"The update runs eagerly, because {reason}.")
            self.refused.add(reason)

    def state_dict(self) -> StateDict:
        return {"eager_because": self.changed, "eager_around": self.is_eager_around}

    def load_state_dict(self, state: StateDict) -> None:
        self.changed, self.is_eager_around = state.get("eager_because"), state.get("eager_around", False)

    def flush_records(self) -> None:
        for graph in self._graphs.values():
            if graph is not None and graph.tracer.names:
                for name, (total, count) in zip(graph.tracer.names, graph.tracer.totals.tolist(), strict=True):
                    self._algorithm._records.add_total(name, total, int(count))
                graph.tracer.totals.zero_()


class StepGraph(Trace):
    """One step, for batches of one layout. Each is copied into the `batch` that it was traced with."""

    def __init__(self, step: MethodType, batch: Any, rows: Any) -> None:
        self._algorithm, module = cast(Learner, step.__self__), cast(LightningModule, step.__self__)
        super().__init__(module.device, 1 if rows is None else len(rows))
        self._step, self.batch, self._frames, self.is_built = step, batch, -1, False
        self.rows = None if rows is None else self.zeros(*rows.shape, dtype=torch.int64)
        optimizers = self._algorithm.updater.optimizers(module)
        self.tracer = Tracer(self, optimizers, self._algorithm.now)
        self._keys, leaves = graphs.leaves_of(batch) if type(batch) is TensorDict else ([], [])
        tensors = {place: each for place, each in enumerate(leaves) if isinstance(each, Tensor)}
        versions = graphs.versions(tensors)
        self._record(step, {"updater": self.tracer, "_records": self.tracer, "now": self.tracer.now})
        self.reads.snapshot.add("an optimiser", self._algorithm.updater.optimizers, module, optimizers, rare=True)
        read = set(map(id, self.inputs))
        self._read = {place: each for place, each in tensors.items() if id(each) in read}
        self._written = [place for place, now in graphs.versions(self._read).items() if now != versions[place]]
        self._put_scalars = [setter(each) for each, _ in self.tracer.scalars.values()]
        self._put_rows = None if self.rows is None else setter(self.rows)

    def _function(self) -> list[Tensor]:
        """What the step adds to the batch, and then what it returns. Of a table's steps, neither is kept."""
        batch = self.batch.copy() if self.rows is None else self.batch[self.row_of(self.rows)]
        given = dict(batch.items(True, True))
        result = self._step(batch)
        self.tracer.finish()
        if not (result is None or isinstance(result, Tensor)):
            raise Untraceable(f"it returns a {type(result).__name__}")
        added = {key: each for key, each in batch.items(True, True) if each is not given.get(key)}
        added, result = (added, result) if self.rows is None else ({}, None)
        self._added, self._has_result = list(added), result is not None
        return [*added.values(), *([] if result is None else [result])]

    def finish_building(self) -> None:
        self.runnable.run(0)
        self.is_built = True
        for optimizer in self.tracer.stepped.values():
            optimizer.zero_grad()  # or those of the last eager update would pass for the present ones

    def has_news(self) -> str | bool:
        """Code and the layout of the networks take longest to compare, so that is done once a batch."""
        is_new_batch, self._frames = self._algorithm.clock.frames != self._frames, self._algorithm.clock.frames
        return self.is_outdated(rare_too=is_new_batch)

    def take(self, batch: Any, rows: Any) -> bool:
        """Makes these its inputs, unless they are laid out otherwise than it was traced for."""
        if self._put_rows is not None:
            self._put_rows(rows)
        self._given = batch
        if batch is self.batch:
            return True
        if type(batch) is not TensorDict:
            return False
        keys, leaves = graphs.leaves_of(batch)
        if keys != self._keys:
            return False
        for place, own in self._read.items():
            leaf = leaves[place]
            if not isinstance(leaf, Tensor) or leaf.shape != own.shape or leaf.dtype is not own.dtype:
                return False
        if self._read:
            with torch.no_grad():
                updates.copy_(list(self._read.values()), [leaves[place] for place in self._read])
        return True

    def scalars(self) -> list[float]:
        """The present values of the rates and the schedules that it reads."""
        for optimizer in self.tracer.stepped.values():
            self._algorithm.updater.set_rates(self._algorithm, optimizer)
        return [value() for _, value in self.tracer.scalars.values()]

    def step(self) -> Tensor | None:
        """What the step would return. Call it after `take`."""
        algorithm, batch, self._given = self._algorithm, self._given, None
        for put, value in zip(self._put_scalars, self.scalars(), strict=True):
            put(value)
        self.run()
        algorithm.clock.updates += self.times * (0 in self.tracer.stepped)
        for place in self._written:
            cast(Tensor, graphs.leaves_of(batch)[1][place]).copy_(self._read[place])
        for key, values in zip(self._added, self.runnable.outputs, strict=False):
            batch.set(key, values.clone())
        return self.runnable.outputs[-1].clone() if self._has_result else None
