"""Processes that score checkpoints while training goes on."""

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from lightrl import storage
from lightrl.algorithms.base import Algorithm
from lightrl.distributed import processes
from lightrl.envs.factory import Task
from lightrl.errors import RunError

_WAITING_EACH = 2  # beyond this many snapshots for each evaluator, training waits


@dataclass(frozen=True)
class Snapshot:
    frames: int
    path: Path
    seed: int


class Evaluators:
    """Takes turns among its processes, and returns results in the order of their snapshots.

    Args:
        devices: one for each process.
    """

    def __init__(
        self, algorithm: Algorithm, env: Task, devices: Sequence[torch.device], episodes: int, max_steps: int
    ) -> None:
        self._jobs = [processes.pack((algorithm.replace(), env, device, episodes, max_steps)) for device in devices]
        self._devices = devices
        self._processes: list[Any] = []
        self._pipes: deque[Connection] = deque()
        self._waiting: deque[tuple[Snapshot, Connection]] = deque()

    def __len__(self) -> int:
        return len(self._jobs)

    def start(self) -> None:
        if not self._jobs:
            return
        with processes.spawning(self._devices) as context:
            for index, job in enumerate(self._jobs):
                ours, theirs = context.Pipe()
                self._processes.append(context.Process(target=_work, args=(index, theirs, job, dict(os.environ))))
                self._processes[-1].start()
                theirs.close()
                self._pipes.append(ours)

    def submit(self, snapshot: Snapshot) -> None:
        self._pipes.rotate()
        self._waiting.append((snapshot, self._pipes[0]))
        with suppress(OSError):  # reading its result gives the cause
            self._pipes[0].send(snapshot)

    def results(self, *, all_of_them: bool, unless: Callable[[], Any]) -> Iterator[tuple[Snapshot, dict[str, Any]]]:
        """Those that are ready, or that must be waited for while `unless()` is false. Each file is then deleted."""
        while self._waiting:
            snapshot, pipe = self._waiting[0]
            must_wait = (all_of_them or len(self._waiting) > _WAITING_EACH * len(self._pipes)) and not unless()
            if pipe.poll(0.1 if must_wait else 0):
                yield snapshot, _receive(pipe)
                self._waiting.popleft()
                snapshot.path.unlink(missing_ok=True)
            elif not must_wait:
                return

    def close(self) -> None:
        processes.end_processes(self._processes, patience=0.0)
        for pipe in self._pipes:
            pipe.close()
        for snapshot, _ in self._waiting:
            snapshot.path.unlink(missing_ok=True)


def _receive(pipe: Connection) -> dict[str, Any]:
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        raise RunError("An evaluator process died, as when it runs out of memory or a simulator crashes.") from None
    if isinstance(message, Exception):
        raise processes.fatal(message, "An evaluator")
    return message


def _work(index: int, pipe: Connection, job: bytes, environ: dict[str, str]) -> None:
    try:
        processes.become_worker(index, environ)
        algorithm, env, device, episodes, max_steps = pickle.loads(job)
        while True:
            snapshot = pipe.recv()
            algorithm.restore(storage.read_checkpoint(snapshot.path))
            pipe.send(algorithm.to(device).evaluate(env, episodes, snapshot.seed, greedy=True, max_steps=max_steps))
    except EOFError:
        return
    except Exception as error:
        pipe.send(processes.describe_failure(error))
