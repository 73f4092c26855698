"""Starting the other learners of a data-parallel run. The calling process is the first."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from lightrl.distributed import collectives, processes

_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": collectives.LOOPBACK, "NCCL_SOCKET_IFNAME": collectives.LOOPBACK}


@contextmanager
def other_learners(job: bytes, folder: Path, devices: Sequence[torch.device]) -> Iterator[None]:
    """`job` is a packed function of a rank and the run folder, which prepares a learner and returns its training."""
    if len(devices) == 1:
        yield
        return
    others: dict[Any, Any] = {}
    with tempfile.TemporaryDirectory() as scratch, processes.variables(**_LOOPBACK_ONLY):
        meeting = Path(scratch, "meeting")
        try:
            with processes.spawning(devices) as context:
                for rank in range(1, len(devices)):
                    ours, theirs = context.Pipe()
                    given = (theirs, rank, folder, meeting, devices, dict(os.environ))
                    others[ours] = context.Process(target=_follow, args=given)
                    others[ours].start()
                    theirs.close()
            for pipe in others:
                pipe.send_bytes(job)
            for pipe, process in others.items():
                _hear(pipe, process)
            with collectives.joined(meeting, 0, len(devices), devices[0]):
                try:
                    yield
                except RuntimeError:  # as when another learner has gone, which knows the cause
                    for pipe in wait(list(others), timeout=1.0):
                        _hear(pipe, others[pipe])
                    raise
        finally:
            processes.end_processes([process for process in others.values() if process.pid], patience=3.0)
            for pipe in others:
                pipe.close()


def _hear(pipe: Any, process: Any) -> None:
    try:
        failure = pipe.recv()
    except (EOFError, OSError):
        failure = processes.death_of(process)
    if failure is not None:
        raise processes.fatal(failure, "A learner") from None


def _follow(
    pipe: Connection, rank: int, folder: Path, meeting: Path, devices: Sequence[torch.device], environ: dict[str, str]
) -> None:
    processes.become_worker(rank, environ)
    failure = None
    try:
        train: Callable[[], None] = pickle.loads(pipe.recv_bytes())(rank, folder)
        pipe.send(None)
        with collectives.joined(meeting, rank, len(devices), devices[rank]):
            train()
    except Exception as error:
        failure = processes.describe_failure(error)
    with suppress(OSError):
        pipe.send(failure)
