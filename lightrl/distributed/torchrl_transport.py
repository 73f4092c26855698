"""Collecting workers on this machine, each the one process of a torchrl collector, so that it can be replaced alone."""

import pickle
import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.collectors import MultiAsyncCollector

from lightrl.distributed import processes, protocol
from lightrl.distributed.job_collector import JobCollector, no_env
from lightrl.distributed.pipe_transport import PipeTransport
from lightrl.distributed.protocol import Answer, Assignment, JobRunner
from lightrl.runtime import machine

_MOST_SHARED_LEAVES = 32  # each keeps a file open in both processes


class LocalWorkers(PipeTransport):
    """Batches come through torchrl's shared buffers if those fit. Requests and info use the pipe.

    Args:
        shared: what jobs are made from: tensors in shared memory, and containers of them.
    """

    def __init__(self, count: int, shared: Any) -> None:
        super().__init__()
        self._count, self._shared = count, shared
        self._collectors: dict[int, Any] = {}
        self._start_errors: dict[int, BaseException] = {}

    def _launch(self, context: Any, assignments: dict[int, Assignment], surroundings: processes.Surroundings) -> None:
        given = {"shared": self._shared, "surroundings": surroundings, "workers": self._count}

        def launch(index: int) -> None:
            self._launch_one(context, index, given | {"seed": assignments[index].seed})

        with ThreadPoolExecutor(len(assignments)) as threads:  # torchrl's constructor waits for its process's imports
            list(threads.map(launch, assignments))

    def _launch_one(self, context: Any, index: int, given: dict[str, Any]) -> None:
        self._pipes[index], theirs = context.Pipe()
        try:
            with theirs:
                self._collectors[index] = MultiAsyncCollector(
                    [no_env],
                    create_env_kwargs=[given | {"pipe": theirs}],
                    collector_class=_WorkerCollector,
                    frames_per_batch=1,  # unused: the job decides
                    use_buffers=True,
                    num_threads=torch.get_num_threads(),
                )
            self.processes[index] = self._collectors[index].procs[0]
            self._free_buffer(index)  # which sets it reading the pipe
        except (RuntimeError, OSError) as error:  # one that dies as it starts is lost like any other
            self._start_errors[index] = error.__cause__ or error

    def _read(self, index: int) -> Answer:
        answer = super()._read(index)
        if not answer.is_in_buffer:
            return answer
        while self.processes[index].is_alive():
            with suppress(queue.Empty):
                batch = self._collectors[index]._get_from_queue(timeout=0.25)[2]
                self._free_buffer(index)
                return answer._replace(batch=batch.unlock_().clear_device_())
        raise EOFError

    def _loss(self, index: int) -> processes.WorkerLost:
        if index in self.processes:
            return super()._loss(index)
        return processes.WorkerLost(f"died as it started ({processes.why_not_started(self._start_errors[index])})")

    def _free_buffer(self, index: int) -> None:
        self._collectors[index].pipes[0].send((None, "continue"))

    def _end(self, indices: list[int], patience: float) -> None:
        super()._end(indices, patience)
        threads = torch.get_num_threads()
        for index in self._collectors.keys() & indices:
            self._collectors.pop(index).shutdown(timeout=1.0, raise_on_error=False)
        torch.set_num_threads(threads)


class _WorkerCollector(JobCollector):
    _use_buffers = True

    def __init__(self, _env: Any, *, create_env_kwargs: dict[str, Any], **_ignored: Any) -> None:
        self._given = create_env_kwargs
        processes.become_worker(self._given["seed"], self._given["surroundings"])
        super().__init__()

    def iterator(self) -> Iterator[TensorDict]:
        pipe, buffer, may_share = self._given["pipe"], None, None
        with suppress(OSError):  # the parent has closed the pipe, which is how a run ends
            self.runner = JobRunner(pipe.recv_bytes(), self._given["shared"])
            while True:
                answer = self.runner.answer(pickle.loads(pipe.recv_bytes()))
                if (batch := answer.batch) is not None and may_share is None:
                    may_share = self._fits_shared_memory(batch)
                if batch is None or not may_share:
                    pipe.send_bytes(protocol.to_bytes(answer))
                    continue
                pipe.send_bytes(protocol.to_bytes(answer._replace(batch=None, is_in_buffer=True)))
                buffer = batch.clone() if buffer is None else buffer.update_(batch)  # torchrl shares the first
                yield buffer
        raise EOFError  # which torchrl takes for that

    def _fits_shared_memory(self, batch: TensorDict) -> bool:
        sizes = [leaf.nbytes for leaf in batch.values(include_nested=True, leaves_only=True)]
        room = machine.free_shared_memory() / (2 * self._given["workers"])
        return len(sizes) <= _MOST_SHARED_LEAVES and all(sizes) and sum(sizes) < room
