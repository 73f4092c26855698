"""Starting the other learners of a data-parallel run. The calling process is the first."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from lightrl.distributed import collectives, processes
from lightrl.distributed.pipe_transport import PipeTransport
from lightrl.distributed.pool import WorkerPool
from lightrl.distributed.protocol import Assignment, Job, Reply
from lightrl.runtime.fork_server import variables

_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": collectives.LOOPBACK, "NCCL_SOCKET_IFNAME": collectives.LOOPBACK}


@contextmanager
def other_learners(prepare: bytes, folder: Path, devices: Sequence[torch.device]) -> Iterator[None]:
    """`prepare` is a packed function of a rank and the run folder, which readies a learner and returns its training."""
    if len(devices) == 1:
        yield
        return
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting")
        stack.enter_context(variables(**_LOOPBACK_ONLY))
        pool = stack.enter_context(closing(WorkerPool(PipeTransport(patience=3.0))))
        for rank, device in enumerate(devices[1:], 1):
            joined = partial(collectives.joined, meeting, rank, len(devices), device)
            pool.start({rank: Assignment.of(partial(_Following, prepare, rank, folder, joined), rank, device)})
        for reply in pool.ask_all(["prepare"] * len(pool.members)):
            _raise_any_failure(reply)
        pool.send_to_idle("train")
        with collectives.joined(meeting, 0, len(devices), devices[0]):
            try:
                yield
            except RuntimeError:  # as when another learner has gone, which knows the cause
                while pool.busy and (replied := pool.poll(1.0)):
                    _raise_any_failure(replied[1])
                raise


def _raise_any_failure(reply: Reply) -> None:
    if isinstance(reply[1], Exception):
        raise processes.fatal(reply[1], "A learner") from None


class _Following(Job):
    def __init__(self, prepare: bytes, rank: int, folder: Path, joined: Callable, _heartbeat: object) -> None:
        self._train, self._joined = processes.unpack(prepare)(rank, folder), joined

    def work(self, request: str) -> Reply:
        if request == "train":
            with self._joined():
                self._train()
        return None, None
