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
    """What a worker does. It is made there, from the memory that the transport shares and any `Collection`."""

    def work(self, request: Any) -> Reply: ...
    def close(self) -> None:
        return None


class Collection(NamedTuple):
    """What a torchrl collector is given, and passes on to its worker."""

    make_envs: processes.Packed
    make_policy: Callable[[], torch.nn.Module]
    frames_per_batch: int


@dataclass(frozen=True)
class Assignment:
    """One worker's job, packed, with the seed of its generators and the device that it uses."""

    job: bytes
    seed: int
    device: torch.device
    collection: Collection | None = None  # if the job is to collect rollouts

    @classmethod
    def of(cls, make_job: Callable[..., Job], seed: int, device: torch.device) -> "Assignment":
        return cls(processes.pack(make_job), seed, device)


class Answer(NamedTuple):
    """A reply on its way, with the warnings given meanwhile. If the job raised, that is the info."""

    batch: TensorDict | None
    info: object
    notes: Sequence[Note] = ()
    storing_device: torch.device | None = None  # if the batch travels apart, in a shared buffer there


class Heartbeat(NamedTuple):
    """News that is no reply: the job is at work, and will be heard from again within so many seconds."""

    seconds: float


class Transport(Protocol):
    """Where workers live. Each has a number, and at most one request at a time."""

    def start(self, assignments: dict[int, Assignment]) -> None: ...
    def send(self, index: int, request: object) -> None: ...
    def wait(self, indices: Sequence[int], seconds: float) -> list[int]:
        """Those for which `receive` would not block."""

    def receive(self, index: int) -> Answer:
        """Raises `WorkerLost` if it died."""

    def broadcast(self, request: object) -> object:
        """The request in the form that is cheapest to send to many."""

    def kill(self, index: int, patience: float = 0.0) -> None: ...
    def close(self) -> None: ...


class JobRunner:
    """The worker's side. The job is made for the first request, so that a failure there is reported like any other."""

    def __init__(self, packed_job: bytes, *arguments: object) -> None:
        self._packed_job, self._arguments = packed_job, arguments
        self._job: Job | None = None

    def answer(self, request: object) -> Answer:
        said: list[Note] = []
        with sent_to(said.append):
            try:
                if self._job is None:
                    self._job = processes.unpack(self._packed_job)(*self._arguments)
                batch, info = self._job.work(request)
                return Answer(batch, info, said)
            except (Exception, SystemExit) as error:
                return Answer(None, processes.describe_failure(error), said)

    def close(self) -> None:
        job, self._job = self._job, None  # torchrl closes a collector more than once
        if job is not None:
            job.close()


def on_host(batch: TensorDict) -> TensorDict:
    return batch if batch.device is None else batch.to("cpu", non_blocking=False)


def to_bytes(answer: Answer) -> bytes:
    """A batch goes as arrays, which pickle many times faster than tensors."""
    batch = answer.batch
    if batch is None:
        return pickle.dumps(tuple(answer))
    return pickle.dumps(((on_host(batch).numpy(), tuple(batch.shape)), *answer[1:]))


def from_bytes(message: bytes) -> Answer:
    batch, *rest = pickle.loads(message)
    return Answer(None if batch is None else TensorDict(*batch), *rest)
