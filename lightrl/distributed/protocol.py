"""What passes between a pool and its workers."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from tensordict import TensorDict

from lightrl.distributed import processes
from lightrl.runtime.notes import Note, sent_to

Reply = tuple[TensorDict | None, Any]  # a batch, of one shape every time, and info of any picklable kind


class Job(Protocol):
    """What a worker does. It is made there, from the memory that the transport shares."""

    def work(self, request: Any) -> Reply: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Assignment:
    """One worker's job, packed, with the seed of its generators and the device that it uses."""

    job: bytes
    seed: int
    device: torch.device

    @classmethod
    def of(cls, make_job: Callable[[Any], Job], seed: int, device: torch.device) -> "Assignment":
        return cls(processes.pack(make_job), seed, device)


class Answer(NamedTuple):
    """A reply on its way, with the warnings given meanwhile. If the job raised, that is the info."""

    batch: TensorDict | None
    info: Any
    notes: Sequence[Note] = ()
    is_in_buffer: bool = False  # whether the batch travels apart, in shared memory


class Heartbeat(NamedTuple):
    """News that is no reply: the job is at work, and will be heard from again within so many seconds."""

    seconds: float


class Transport(Protocol):
    """Where workers live. Each has a number, and at most one request at a time."""

    def start(self, assignments: dict[int, Assignment]) -> None: ...
    def send(self, index: int, request: Any) -> None: ...
    def wait(self, indices: Sequence[int], seconds: float) -> list[int]:
        """Those for which `receive` would not block."""

    def receive(self, index: int) -> Answer:
        """Raises `WorkerLost` if it died."""

    def broadcast(self, request: Any) -> Any:
        """The request in the form that is cheapest to send to many."""

    def kill(self, index: int, patience: float = 0.0) -> None: ...
    def close(self) -> None: ...


class JobRunner:
    """The worker's side. The job is made for the first request, so that a failure there is reported like any other."""

    def __init__(self, packed_job: bytes, shared: Any) -> None:
        self._packed_job, self._shared = packed_job, shared
        self._job: Job | None = None

    def answer(self, request: Any) -> Answer:
        said: list[Note] = []
        with sent_to(said.append):
            try:
                if self._job is None:
                    self._job = processes.unpack(self._packed_job)(self._shared)
                batch, info = self._job.work(request)
                return Answer(batch, info, said)
            except (Exception, SystemExit) as error:
                return Answer(None, processes.describe_failure(error), said)

    def close(self) -> None:
        job, self._job = self._job, None  # torchrl closes a collector more than once
        if job is not None:
            job.close()


def to_bytes(answer: Answer) -> bytes:
    """A batch goes as arrays, which pickle many times faster than tensors."""
    batch = answer.batch
    return pickle.dumps((None if batch is None else (batch.numpy(), tuple(batch.shape)), *answer[1:]))


def from_bytes(message: bytes) -> Answer:
    batch, *rest = pickle.loads(message)
    return Answer(None if batch is None else TensorDict(*batch), *rest)
