"""Workers on this machine, each a plain process at the end of a pipe."""

import multiprocessing
import os
import pickle
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from lightrl.distributed import processes, protocol
from lightrl.distributed.processes import WorkerLost
from lightrl.distributed.protocol import Answer, Assignment, JobRunner


class PipeTransport:
    """Args:
    patience: the seconds that closing gives the workers to end by themselves.
    shared: what jobs are made from: tensors in shared memory, and containers of them. Without it they are made from a
        function by which they can send a `Heartbeat`.
    """

    def __init__(self, patience: float = 2.0, shared: object = None) -> None:
        self.processes: dict[int, BaseProcess] = {}
        self._pipes: dict[int, Connection] = {}
        self._patience, self._shared = patience, shared

    def start(self, assignments: dict[int, Assignment]) -> None:
        if not assignments:
            return
        surroundings = processes.Surroundings(dict(os.environ), multiprocessing.get_start_method(allow_none=True))
        with processes.spawning(each.device for each in assignments.values()) as context:
            self._launch(context, assignments, surroundings)
        for index, assignment in assignments.items():
            self.send(index, assignment.job)

    def _launch(self, context: Any, assignments: dict[int, Assignment], surroundings: processes.Surroundings) -> None:
        for index, assignment in assignments.items():
            self._pipes[index], theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_work, args=(theirs, assignment.seed, surroundings, self._shared))
                process.start()
            self.processes[index] = process

    def send(self, index: int, request: object) -> None:
        with suppress(OSError):  # `receive` gives the cause
            self._pipes[index].send_bytes(pickle.dumps(request))

    def wait(self, indices: Sequence[int], seconds: float) -> list[int]:
        pipes = [self._pipes[index] for index in indices]
        # A simulator's own subprocess can keep a dead worker's pipe open.
        exits = {index: self.processes[index].sentinel for index in indices if index in self.processes}
        ready = wait([*pipes, *exits.values()], seconds)
        return [index for index in indices if self._pipes[index] in ready or exits.get(index) in ready]

    def receive(self, index: int) -> Answer:
        try:
            if not self._pipes[index].poll():
                raise EOFError
            return self._read(index)
        except (EOFError, OSError):
            raise self._loss(index) from None

    def _read(self, index: int) -> Answer:
        return protocol.from_bytes(self._pipes[index].recv_bytes())

    def _loss(self, index: int) -> WorkerLost:
        process = self.processes[index]
        process.join(5.0)  # its pipe closes before its exit code is known
        return WorkerLost(f"died (exit code {process.exitcode}), as when it runs out of memory or a simulator crashes")

    def broadcast(self, request: object) -> object:
        return request

    def kill(self, index: int, patience: float = 0.0) -> None:
        self._end([index], patience)

    def close(self) -> None:
        self._end(list(self._pipes), self._patience)

    def _end(self, indices: list[int], patience: float) -> None:
        """Waits that long in all for them to exit by themselves, and kills any that does not."""
        for index in indices:
            self._pipes.pop(index).close()  # on which an idle worker closes its job and exits
        deadline = time.monotonic() + patience
        for process in [self.processes.pop(index) for index in indices if index in self.processes]:
            process.join(max(deadline - time.monotonic(), 0.0))
            if process.is_alive():
                process.kill()
                process.join()


def _work(pipe: Connection, seed: int, surroundings: processes.Surroundings, shared: object) -> None:
    def send_heartbeat(seconds: float) -> None:
        pipe.send_bytes(protocol.to_bytes(Answer(None, protocol.Heartbeat(seconds))))

    processes.become_worker(seed, surroundings)
    with suppress(EOFError, OSError), closing(JobRunner(pipe.recv(), shared or send_heartbeat)) as runner:
        while True:  # until the parent closes the pipe
            pipe.send_bytes(protocol.to_bytes(runner.answer(pipe.recv())))
