"""Workers on this machine, each a plain process at the end of a pipe."""

import pickle
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from lightrl.distributed import processes, protocol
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
        surroundings = processes.Surroundings.here()
        with processes.spawning(each.device for each in assignments.values()) as context:
            self._launch(context, assignments, surroundings)
        for index, assignment in assignments.items():
            self._send_bytes(index, assignment.job)

    def _launch(self, context: Any, assignments: dict[int, Assignment], surroundings: processes.Surroundings) -> None:
        for index, assignment in assignments.items():
            self._pipes[index], theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_work, args=(theirs, assignment.seed, surroundings, self._shared))
                process.start()
            self.processes[index] = process

    def send(self, index: int, request: object) -> None:
        self._send_bytes(index, pickle.dumps(request))

    def _send_bytes(self, index: int, message: bytes) -> None:
        with suppress(OSError):  # `receive` gives the cause
            self._pipes[index].send_bytes(message)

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

    def _loss(self, index: int) -> processes.WorkerLost:
        return processes.death_of(self.processes[index])

    def broadcast(self, request: object) -> object:
        return request

    def kill(self, index: int, patience: float = 0.0) -> None:
        self._end([index], patience)

    def close(self) -> None:
        self._end(list(self._pipes), self._patience)

    def _end(self, indices: list[int], patience: float) -> None:
        for index in indices:
            self._pipes.pop(index).close()  # on which an idle worker closes its job and exits
        processes.end_processes([self.processes.pop(index) for index in indices if index in self.processes], patience)


def _work(pipe: Connection, seed: int, surroundings: processes.Surroundings, shared: object) -> None:
    def send_heartbeat(seconds: float) -> None:
        pipe.send_bytes(protocol.to_bytes(Answer(None, protocol.Heartbeat(seconds))))

    processes.become_worker(seed, surroundings)
    with suppress(EOFError, OSError), closing(JobRunner(pipe.recv_bytes(), shared or send_heartbeat)) as runner:
        while True:  # until the parent closes the pipe
            pipe.send_bytes(protocol.to_bytes(runner.answer(pickle.loads(pipe.recv_bytes()))))
