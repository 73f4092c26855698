"""Workers on this machine, each the one process of a torchrl collector, so that it can be replaced alone."""

import os
import pickle
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.collectors import MultiAsyncCollector

from lightrl.collect.source import Placement, Setup
from lightrl.distributed import processes
from lightrl.distributed.job_collector import JobCollector, no_env
from lightrl.distributed.pool import Reply


class LocalWorkers:
    """Batches come through torchrl's shared buffers. Orders and news have no fixed shape, and use a pipe beside it."""

    def __init__(self, setup: Setup, shared: Any) -> None:
        self.devices, self.shared = setup.devices, shared
        self._collectors: dict[int, Any] = {}
        self._pipes: dict[int, Any] = {}

    def start(self, jobs: dict[int, tuple[bytes, Placement]]) -> None:
        # In threads, because torchrl's constructor waits for its process's imports.
        with processes.spawning(self.devices) as context, ThreadPoolExecutor(len(jobs)) as threads:
            list(threads.map(lambda index: self._start(context, index, *jobs[index]), jobs))

    def _start(self, context: Any, index: int, job: bytes, placement: Placement) -> None:
        self._pipes[index], theirs = context.Pipe()
        given = {"pipe": theirs, "shared": self.shared, "seed": placement.seed, "environ": dict(os.environ)}
        with theirs, suppress(RuntimeError, OSError):  # one that dies as it starts is lost like any other
            self._collectors[index] = MultiAsyncCollector(
                [no_env],
                create_env_kwargs=[given],
                collector_class=_WorkerCollector,
                frames_per_batch=1,  # unused: the job decides
                use_buffers=True,
                num_threads=torch.get_num_threads(),
            )
            self._free_buffer(index)  # first, or it would not be reading when a long job fills the pipe
            self._pipes[index].send_bytes(job)

    def send(self, index: int, order: Any) -> None:
        with suppress(OSError):  # `receive` gives the cause
            self._pipes[index].send_bytes(pickle.dumps(order))

    def wait(self, indices: Sequence[int], seconds: float) -> list[int]:
        watched = {self._pipes[index]: index for index in indices}
        # A simulator's own subprocess can keep a dead worker's pipe open.
        watched |= {self._collectors[i].procs[0].sentinel: i for i in indices if i in self._collectors}
        return [watched[each] for each in wait(watched, seconds)]

    def receive(self, index: int) -> Reply:
        try:
            if not self._pipes[index].poll():
                raise EOFError
            has_batch, news = pickle.loads(self._pipes[index].recv_bytes())
            return self._take_batch(index) if has_batch else None, news
        except (EOFError, OSError):
            started = self._collectors.get(index)
            raise processes.death_of(None if started is None else started.procs[0]) from None

    def _take_batch(self, index: int) -> TensorDict:
        collector = self._collectors[index]
        while collector.procs[0].is_alive():
            with suppress(queue.Empty):
                batch = collector._get_from_queue(timeout=0.25)[2]
                self._free_buffer(index)
                return batch.unlock_().clear_device_()
        raise EOFError

    def _free_buffer(self, index: int) -> None:
        self._collectors[index].pipes[0].send((None, "continue"))

    def broadcast(self, order: Any) -> Any:
        return order

    def dismiss(self, index: int) -> None:
        self._end([index], patience=0.0)

    def close(self) -> None:
        self._end(list(self._pipes), patience=2.0)

    def _end(self, indices: list[int], patience: float) -> None:
        for index in indices:
            self._pipes.pop(index).close()  # on which an idle worker closes its environments and exits
        collectors = [self._collectors.pop(index) for index in indices if index in self._collectors]
        processes.end_processes([collector.procs[0] for collector in collectors], patience)
        threads = torch.get_num_threads()
        for collector in collectors:
            collector.shutdown(timeout=1.0, raise_on_error=False)
        torch.set_num_threads(threads)


class _WorkerCollector(JobCollector):
    _use_buffers = True

    def __init__(self, _env: Any, *, create_env_kwargs: dict[str, Any], **_ignored: Any) -> None:
        given = create_env_kwargs
        processes.become_worker(given["seed"], given["environ"])
        super().__init__(given["shared"])
        self._pipe = given["pipe"]

    def iterator(self) -> Iterator[TensorDict]:
        buffer = None
        with suppress(OSError):  # the parent has closed the pipe, which is how a run ends
            self.packed_job = self._pipe.recv_bytes()
            while True:
                batch, news = self.serve(pickle.loads(self._pipe.recv_bytes()))
                # Plain pickle: torch's would hold a shared-memory file open for each tensor.
                self._pipe.send_bytes(pickle.dumps((batch is not None, news)))
                if batch is not None:
                    buffer = batch.clone() if buffer is None else buffer.update_(batch)  # torchrl shares the first
                    yield buffer
        raise EOFError  # which torchrl takes for that
