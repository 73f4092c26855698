"""The one supervisor of other processes: collectors, evaluators, learners and a sweep's runs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightrl.distributed import processes
from lightrl.distributed.protocol import Assignment, Heartbeat, Reply, Transport
from lightrl.errors import RunError
from lightrl.runtime import notes

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3.0


class Interrupted(Exception):
    """A stop signal came, and the workers did not finish their requests promptly."""


@dataclass
class Supervision:
    """The limits on lost workers, and the run's ways to hear of them and to end a wait."""

    timeout: float = 600.0
    max_restarts: int = 10
    restarts: int = 0
    say: Callable[[str], None] = print
    stopping: Callable[[], bool] = lambda: False


@dataclass
class _Request:
    content: object
    limit: float
    waited: float = 0.0


class WorkerPool:
    """Sends workers their requests, and notices when one dies, raises or stops answering.

    Args:
        replacement: given a lost worker's number and the count of restarts, returns its successor's assignment.
            Without it no worker is replaced, and the error is the info in its reply.
    """

    def __init__(
        self,
        transport: Transport,
        supervision: Supervision | None = None,
        replacement: Callable[[int, int], Assignment] | None = None,
    ) -> None:
        self.transport, self.replacement = transport, replacement
        self.supervision = supervision or Supervision(timeout=float("inf"))
        self.members: list[int] = []
        self.busy: dict[int, _Request] = {}  # oldest first
        self.broken = False  # by a failure or a signal, with requests unanswered
        self._polled = time.monotonic()
        self._stop_by = float("inf")

    def start(self, assignments: dict[int, Assignment]) -> None:
        self.members += assignments
        self.transport.start(assignments)

    def send(self, index: int, request: object) -> None:
        self.busy[index] = _Request(request, self.supervision.timeout)
        self.transport.send(index, request)

    def idle(self) -> list[int]:
        return [index for index in self.members if index not in self.busy]

    def send_to_idle(self, request: object) -> None:
        for index in self.idle():
            self.send(index, request)

    def ask_all(self, requests: Sequence[object]) -> list[Reply]:
        """One request for each worker, and their replies in the same order."""
        for index, request in zip(self.members, requests, strict=True):
            self.send(index, request)
        replies = dict(self.next_reply() for _ in requests)
        return [replies[index] for index in self.members]

    def is_ready(self) -> bool:
        """Whether `next_reply` has something to do: take a reply, replace a worker, or stop."""
        return bool(self._ready_or_overdue(0.0)) or self.supervision.stopping()

    def next_reply(self) -> tuple[int, Reply]:
        if self.broken:
            raise Interrupted
        self.broken = True  # unless this returns
        while (replied := self.poll(_POLL_SECONDS)) is None:
            if self.supervision.stopping():
                self._stop_by = min(self._stop_by, time.monotonic() + _GRACE_SECONDS)
                if time.monotonic() > self._stop_by:
                    raise Interrupted
        self.broken = False
        return replied

    def poll(self, seconds: float) -> tuple[int, Reply] | None:
        """From whichever worker replies in that time, the longest waiting first."""
        for index in self._ready_or_overdue(seconds):
            request = self.busy[index]
            batch, info = self._receive(index)
            if isinstance(info, Heartbeat):
                request.limit, request.waited = info.seconds, 0.0
            elif self.replacement is None or not isinstance(info, Exception):
                del self.busy[index]
                return index, (batch, info)
            elif isinstance(info, processes.WorkerLost):
                self._replace(index, info, self.replacement)
            else:
                raise info
        return None

    def kill(self, index: int, patience: float = 0.0) -> None:
        self.members.remove(index)
        self.busy.pop(index, None)
        self.transport.kill(index, patience)

    def close(self) -> None:
        self.transport.close()

    def _ready_or_overdue(self, seconds: float) -> list[int]:
        """A pause of this process counts for a second at most."""
        ready, now = set(self.transport.wait(list(self.busy), seconds)), time.monotonic()
        passed, self._polled = min(now - self._polled, 1.0), now
        for index in self.busy.keys() - ready:
            self.busy[index].waited += passed
        return [index for index, request in self.busy.items() if index in ready or request.waited > request.limit]

    def _receive(self, index: int) -> Reply:
        request = self.busy[index]
        if request.waited > request.limit:
            return None, processes.WorkerLost(f"did not answer within worker_timeout ({request.limit:g} s)")
        try:
            answer = self.transport.receive(index)
        except processes.WorkerLost as loss:
            return None, loss
        for note in answer.notes:
            notes.warn(*note)
        return answer.batch, answer.info

    def _replace(self, index: int, loss: processes.WorkerLost, replacement: Callable[[int, int], Assignment]) -> None:
        """The replacement gets its predecessor's request."""
        supervision = self.supervision
        self.transport.kill(index)
        if supervision.stopping():
            raise Interrupted
        if supervision.restarts >= supervision.max_restarts:
            limit = f"It is not replaced, since max_restarts ({supervision.max_restarts}) is used up."
            raise RunError(f"Worker {index} {loss}. {limit}\n\n{loss.details}".rstrip()) from None
        supervision.restarts += 1
        count = f"restart {supervision.restarts} of {supervision.max_restarts}"
        supervision.say(f"Worker {index} {loss}. Its replacement starts new episodes ({count}).")
        self.transport.start({index: replacement(index, supervision.restarts)})
        self.send(index, self.busy.pop(index).content)
