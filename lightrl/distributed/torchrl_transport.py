"""Collecting workers on this machine, each the one process of a torchrl collector, so that it can be replaced alone.

A worker has one buffer, in shared memory or on its simulator's device. It owns that memory, and writes to it only
between being told to continue and handing it over. The learner takes a copy, so no batch depends on a worker's life.
"""

import pickle
import queue
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torchrl.collectors import BaseCollector, Collector, MultiAsyncCollector
from torchrl.data.utils import CloudpickleWrapper

from lightrl.distributed import processes, protocol
from lightrl.distributed.pipe_transport import PipeTransport
from lightrl.distributed.protocol import Answer, Assignment, JobRunner
from lightrl.runtime import machine, notes
from lightrl.runtime.devices import CPU

_MOST_SHARED_LEAVES = 32  # each keeps a file open in both processes
_PROBE_SECONDS = 60.0  # after a probe, for the answer that the worker has ready


class _Link(NamedTuple):
    """What a worker has of its parent."""

    pipe: Connection
    seed: int
    surroundings: processes.Surroundings
    shared: object
    workers: int
    learner_device: torch.device


class _Probe(NamedTuple):
    """A worker's question: can the learner open this handle of a tensor on its device?"""

    handle: bytes | None  # if the worker could make one


class LocalWorkers(PipeTransport):
    """Batches come through torchrl's buffers if those can be shared. Requests and info use the pipe."""

    def __init__(self, count: int, shared: object, learner_device: torch.device) -> None:
        super().__init__(shared=shared)
        self._count, self._learner_device = count, learner_device
        self._collectors: dict[int, MultiAsyncCollector] = {}
        self._start_errors: dict[int, BaseException] = {}

    def _launch(
        self, context: BaseContext, assignments: dict[int, Assignment], surroundings: processes.Surroundings
    ) -> None:
        def launch(index: int, assignment: Assignment) -> None:
            self._pipes[index], theirs = context.Pipe()
            link = _Link(theirs, assignment.seed, surroundings, self._shared, self._count, self._learner_device)
            try:
                with theirs:
                    self._collectors[index] = _start_collector(assignment, link, context)
                self.processes[index] = self._collectors[index].procs[0]
                self._free_buffer(index)  # which sets it reading the pipe
            except (RuntimeError, OSError) as error:  # one that dies as it starts is lost like any other
                self._start_errors[index] = error.__cause__ or error

        with ThreadPoolExecutor(len(assignments)) as threads:  # torchrl's constructor waits for its process's imports
            list(threads.map(launch, assignments, assignments.values()))

    def _read(self, index: int) -> Answer:
        answer = super()._read(index)
        if isinstance(answer.info, _Probe):
            self.send(index, _can_open(answer.info.handle))
            self.wait([index], _PROBE_SECONDS)
            return self.receive(index)
        if answer.storing_device is None:
            return answer
        return answer._replace(batch=self._copy_buffer(index, answer.storing_device))

    def _copy_buffer(self, index: int, device: torch.device) -> TensorDict:
        while self.processes[index].is_alive():
            try:
                _, _, batch = self._collectors[index]._get_from_queue(timeout=0.25)  # a clone
            except queue.Empty:
                continue
            except RuntimeError:  # a device refuses the handles of a process that has died
                self.processes[index].join(1.0)
                if self.processes[index].is_alive():
                    raise
                break
            _finish_copies(device)
            self._free_buffer(index)
            batch = batch.unlock_().clear_device_()
            return batch if device == CPU else batch.to(self._learner_device)
        raise EOFError

    def _loss(self, index: int) -> processes.WorkerLost:
        if index in self.processes:
            return super()._loss(index)
        return processes.WorkerLost(f"died as it started ({processes.why_not_started(self._start_errors[index])})")

    def _free_buffer(self, index: int) -> None:
        self._collectors[index].pipes[0].send((None, "continue"))

    def _end(self, indices: list[int], patience: float) -> None:
        collectors = [self._collectors.pop(index) for index in indices if index in self._collectors]
        for collector in collectors:
            collector.out_tensordicts.clear()  # a device's memory must be let go of before its owner exits
        super()._end(indices, patience)
        threads = torch.get_num_threads()
        for collector in collectors:
            collector.shutdown(timeout=1.0, raise_on_error=False)
        torch.set_num_threads(threads)


def _start_collector(assignment: Assignment, link: _Link, context: BaseContext) -> MultiAsyncCollector:
    """Given a `policy` in place of its factory, torchrl would change a worker's weights in the middle of a rollout."""
    assert assignment.collection is not None
    make_envs, make_policy, frames_per_batch = assignment.collection
    factories: list[object] = [make_envs, make_policy]
    with ExitStack() as stack:
        if context.get_start_method() == "spawn":
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lightrl-"))
            factories = [_ViaFile(make_envs, Path(folder, "envs")), _ViaFile(make_policy, Path(folder, "policy"))]
        collector = MultiAsyncCollector(
            [factories[0]],
            policy_factory=factories[1],
            frames_per_batch=frames_per_batch,
            collector_class=_WorkerCollector,
            create_env_kwargs=[{"link": link}],
            use_buffers=True,
            num_threads=torch.get_num_threads(),
        )
    collector.policy_factory = [None]  # or the learner would keep a copy of the weights for each worker
    return collector


class _ViaFile:
    """Unpickles as its content. `spawn` waits for ever to hand large arguments to a process that dies as it starts."""

    def __init__(self, content: object, path: Path) -> None:
        path.write_bytes(pickle.dumps(content))
        self._path = path

    def __reduce__(self) -> tuple[Callable[[Path], object], tuple[Path]]:
        return _unpickle_file, (self._path,)


def _unpickle_file(path: Path) -> object:
    return pickle.loads(path.read_bytes())


def _can_open(handle: bytes | None) -> bool:
    if handle is not None:
        with suppress(RuntimeError, OSError):
            pickle.loads(handle)
            return True
    notes.warn("host", "Processes cannot share this device's memory, so workers' batches pass through the host.")
    return False


def _finish_copies(device: torch.device) -> None:
    """A device only queues a copy, and does not order the work of two processes."""
    if device != CPU:
        torch.get_device_module(device).synchronize(device)


class _WorkerCollector(Collector):
    """lightrl's own loop in the place of `Collector`'s.

    Nothing supervises this constructor, so the environments and the policy are made at the first request.
    """

    policy = None
    _use_buffers = True

    def __init__(self, create_env_fn: CloudpickleWrapper, **given: Any) -> None:
        self._link: _Link = given["create_env_kwargs"]["link"]
        processes.become_worker(self._link.seed, self._link.surroundings)
        BaseCollector.__init__(self)
        self._collection = protocol.Collection(create_env_fn.fn, given["policy_factory"], given["frames_per_batch"])
        self._runner: JobRunner | None = None

    def iterator(self) -> Iterator[TensorDict]:
        pipe, buffer, device, is_first = self._link.pipe, None, None, True
        with suppress(OSError):  # the parent has closed the pipe, which is how a run ends
            self._runner = JobRunner(pipe.recv(), self._link.shared, self._collection)
            while True:
                answer = self._runner.answer(pipe.recv())
                batch = answer.batch
                if batch is not None and is_first:
                    device, is_first = self._storing_device(batch), False
                if batch is None or device is None:
                    pipe.send_bytes(protocol.to_bytes(answer))
                    continue
                pipe.send_bytes(protocol.to_bytes(answer._replace(batch=None, storing_device=device)))
                if device == CPU:
                    batch = protocol.on_host(batch)
                if buffer is None:  # torchrl shares the first, leaf by leaf if it has no device of its own
                    buffer = batch.clone().clear_device_()
                else:
                    buffer.update_(batch)
                _finish_copies(device)
                yield buffer
        raise EOFError  # which torchrl takes for that

    def _storing_device(self, batch: TensorDict) -> torch.device | None:
        """Where the buffer is to be, if there can be one."""
        device = batch.device or CPU
        if device != CPU and device.type == self._link.learner_device.type and self._can_share(device):
            return device
        sizes = [leaf.nbytes for leaf in batch.values(include_nested=True, leaves_only=True)]
        room = machine.free_shared_memory() / (2 * self._link.workers)
        return CPU if len(sizes) <= _MOST_SHARED_LEAVES and all(sizes) and sum(sizes) < room else None

    def _can_share(self, device: torch.device) -> bool:
        """Not every driver or container allows it, and torchrl's queue would lose the batch without a word."""
        tensor = torch.ones(1, device=device)
        try:
            handle = bytes(ForkingPickler.dumps(tensor))
        except (RuntimeError, OSError):
            handle = None
        self._link.pipe.send_bytes(protocol.to_bytes(Answer(None, _Probe(handle))))
        return self._link.pipe.recv()

    def shutdown(self, *_: object, **__: object) -> None:
        if self._runner is not None:
            self._runner.close()
