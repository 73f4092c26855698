"""Supervising workers: each is sent orders, and is replaced if it dies, raises or stops answering."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from tensordict import TensorDict

from lightrl.collect.source import Placement, Setup
from lightrl.distributed import processes
from lightrl.errors import RunError

Reply = tuple[TensorDict | None, Any]  # a batch, of one shape every time, and news of any picklable kind
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3.0


class Job(Protocol):
    """What a worker does. It is made there, from the memory that the pool shares."""

    def work(self, order: Any) -> Reply: ...
    def close(self) -> None: ...


class Transport(Protocol):
    """Where workers live. Each has a number, and at most one order at a time."""

    def start(self, jobs: dict[int, tuple[bytes, Placement]]) -> None: ...
    def send(self, index: int, order: Any) -> None: ...
    def wait(self, indices: Sequence[int], seconds: float) -> list[int]:
        """Those for which `receive` would not block."""

    def receive(self, index: int) -> Reply:
        """Raises `WorkerLost` if it died. If the job raised, that is the news."""

    def broadcast(self, order: Any) -> Any:
        """The order in the form that is cheapest to send to many."""

    def dismiss(self, index: int) -> None: ...
    def close(self) -> None: ...


class Interrupted(Exception):
    """A stop signal came, and the workers did not finish their orders promptly."""


@dataclass
class _Order:
    content: Any
    waited: float = 0.0


class WorkerPool:
    """Args:
    brief: given a worker's number, its placement and whether it replaces another, returns what makes its job.
    shared: tensors in shared memory, and containers of them. Ray's actors get None.
    """

    def __init__(
        self, setup: Setup, brief: Callable[[int, Placement, bool], Callable[[Any], Job]], shared: Any = None
    ) -> None:
        self.setup, self.brief, self.supervision = setup, brief, setup.supervision
        self.transport: Transport
        if setup.backend == "ray":
            from lightrl.distributed.ray_transport import RayActors

            self.transport = RayActors(setup)
        else:
            from lightrl.distributed.torchrl_transport import LocalWorkers

            self.transport = LocalWorkers(setup, shared)
        self.busy: dict[int, _Order] = {}  # oldest first
        self.broken = False  # by a failure or a signal, with orders unanswered
        self._polled = time.monotonic()
        self._stop_by = float("inf")

    def start(self) -> None:
        placements = enumerate(self.setup.placements())
        self.transport.start({index: self._job(index, each, replacing=False) for index, each in placements})

    def send(self, index: int, order: Any) -> None:
        self.busy[index] = _Order(order)
        self.transport.send(index, order)

    def send_to_idle(self, order: Any) -> None:
        for index in range(self.setup.workers):
            if index not in self.busy:
                self.send(index, order)

    def ask_all(self, orders: Sequence[Any]) -> list[Reply]:
        """One order for each worker, and their replies in the same order."""
        for index, order in enumerate(orders):
            self.send(index, order)
        replies = dict(self.next_reply() for _ in orders)
        return [replies[index] for index in range(len(orders))]

    def is_ready(self) -> bool:
        """Whether `next_reply` has something to do: take a reply, replace a worker, or stop."""
        return bool(self._poll(0.0)) or self.supervision.stopping()

    def next_reply(self) -> tuple[int, Reply]:
        """From whichever worker has one, the longest waiting first. A replacement gets its predecessor's order."""
        if self.broken:
            raise Interrupted
        self.broken = True  # unless this returns
        while True:
            for index in self._poll(_POLL_SECONDS)[:1]:
                try:
                    if self.busy[index].waited > (limit := self.supervision.timeout):
                        raise processes.WorkerLost(f"did not answer within worker_timeout ({limit:g} s)")
                    reply = self.transport.receive(index)
                    if isinstance(reply[1], Exception):
                        raise reply[1]
                except processes.WorkerLost as loss:
                    self._replace(index, loss)
                else:
                    del self.busy[index]
                    self.broken = False
                    return index, reply
            if self.supervision.stopping():
                self._stop_by = min(self._stop_by, time.monotonic() + _GRACE_SECONDS)
                if time.monotonic() > self._stop_by:
                    raise Interrupted

    def close(self) -> None:
        self.transport.close()

    def _job(self, index: int, placement: Placement, *, replacing: bool) -> tuple[bytes, Placement]:
        seen = placement
        if self.setup.backend == "ray" and placement.device.type == "cuda":  # an actor sees only its own GPU
            seen = replace(placement, device=torch.device("cuda:0"))
        return processes.pack(self.brief(index, seen, replacing)), placement

    def _poll(self, seconds: float) -> list[int]:
        """Those that are ready or overdue. A pause of this process counts for a second at most."""
        ready, now = set(self.transport.wait(list(self.busy), seconds)), time.monotonic()
        passed, self._polled = min(now - self._polled, 1.0), now
        for index in self.busy.keys() - ready:
            self.busy[index].waited += passed
        return [i for i, order in self.busy.items() if i in ready or order.waited > self.supervision.timeout]

    def _replace(self, index: int, loss: processes.WorkerLost) -> None:
        supervision = self.supervision
        self.transport.dismiss(index)
        if supervision.stopping():
            raise Interrupted
        if supervision.restarts >= supervision.max_restarts:
            limit = f"It is not replaced, since max_restarts ({supervision.max_restarts}) is used up."
            raise RunError(f"Worker {index} {loss}. {limit}\n\n{loss.details}".rstrip()) from None
        supervision.restarts += 1
        count = f"restart {supervision.restarts} of {supervision.max_restarts}"
        supervision.say(f"Worker {index} {loss}. Its replacement starts new episodes ({count}).")
        placement = self.setup.placements(attempt=supervision.restarts)[index]
        self.transport.start({index: self._job(index, placement, replacing=True)})
        self.send(index, self.busy.pop(index).content)
