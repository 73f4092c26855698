"""Workers on this machine, each a plain process at the end of a pipe."""

import pickle
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from lightrl.distributed import processes, protocol
from lightrl.distributed.protocol import Answer, Assignment, JobRunner


class PipeTransport:
    """Its jobs are made from a function by which they can send a `Heartbeat`.

    Args:
        patience: the seconds that closing gives them to end by themselves.
    """

    def __init__(self, patience: float = 2.0) -> None:
        self.processes: dict[int, Any] = {}
        self._pipes: dict[int, Any] = {}
        self._patience = patience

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
                process = context.Process(target=_work, args=(theirs, assignment.seed, surroundings))
                process.start()
            self.processes[index] = process

    def send(self, index: int, request: Any) -> None:
        self._send_bytes(index, pickle.dumps(request))

    def _send_bytes(self, index: int, message: bytes) -> None:
        with suppress(OSError):  # `receive` gives the cause
            self._pipes[index].send_bytes(message)

    def wait(self, indices: Sequence[int], seconds: float) -> list[int]:
        watched = {self._pipes[index]: index for index in indices}
        # A simulator's own subprocess can keep a dead worker's pipe open.
        watched |= {self.processes[index].sentinel: index for index in indices if index in self.processes}
        return [watched[each] for each in wait(watched, seconds)]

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

    def broadcast(self, request: Any) -> Any:
        return request

    def kill(self, index: int, patience: float = 0.0) -> None:
        self._end([index], patience)

    def close(self) -> None:
        self._end(list(self._pipes), self._patience)

    def _end(self, indices: list[int], patience: float) -> None:
        for index in indices:
            self._pipes.pop(index).close()  # on which an idle worker closes its job and exits
        processes.end_processes([self.processes.pop(index) for index in indices if index in self.processes], patience)


def _work(pipe: Connection, seed: int, surroundings: processes.Surroundings) -> None:
    def send_heartbeat(seconds: float) -> None:
        pipe.send_bytes(protocol.to_bytes(Answer(None, protocol.Heartbeat(seconds))))

    processes.become_worker(seed, surroundings)
    with suppress(EOFError, OSError), closing(JobRunner(pipe.recv_bytes(), send_heartbeat)) as runner:
        while True:  # until the parent closes the pipe
            pipe.send_bytes(protocol.to_bytes(runner.answer(pickle.loads(pipe.recv_bytes()))))
