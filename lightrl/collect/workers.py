"""What the sources that have workers share."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import cloudpickle
import torch

from lightrl.collect.source import Setup, Source, WorkerSpec
from lightrl.distributed import processes
from lightrl.distributed.pipe_transport import PipeTransport
from lightrl.distributed.pool import WorkerPool
from lightrl.distributed.protocol import Assignment, Collection, Job, Reply, Transport
from lightrl.envs.access import EnvRequest
from lightrl.fast import switch
from lightrl.fast.networks import with_fast_paths


def speed_up_worker(placement: WorkerSpec, networks: torch.nn.Module) -> None:
    """Takes the run's choice of fast paths, for the rest of the process."""
    processes.for_life.enter_context(switch.fast_paths(placement.fast_paths))
    processes.for_life.enter_context(with_fast_paths(networks))


def answer(ask: Callable[[EnvRequest], list[object]], request: EnvRequest) -> Reply:
    """A worker's reply. An error is the caller's to hear of, and no reason to replace the worker."""
    try:
        return None, cloudpickle.dumps(ask(request))
    except Exception as error:
        failure = processes.fatal(processes.describe_failure(error), f"An environment's {request.name}")
        return None, cloudpickle.dumps(failure)


class WorkerSource(Source):
    """It has a worker for each of the setup's placements, which is replaced if it is lost.

    Args:
        shared: what jobs are made from. Ray's actors get None.
        collection: for workers that collect rollouts, what torchrl's collector is given for a placement.
    """

    def __init__(
        self, setup: Setup, shared: object = None, collection: Callable[[WorkerSpec], Collection] | None = None
    ) -> None:
        self.setup, self.collection = setup, collection
        transport: Transport
        if setup.backend == "ray":
            from lightrl.distributed.ray_transport import RayActors

            transport = RayActors(setup.ray_address, [each.device for each in setup.placements()])
        elif collection is None:
            transport = PipeTransport(shared=shared)
        else:
            from lightrl.distributed.torchrl_transport import LocalWorkers

            transport = LocalWorkers(setup.workers, shared, setup.learner_device)
        self.pool = WorkerPool(transport, setup.supervision, self._assign)
        self._arrived: deque[Reply] = deque()  # replies that were waited for, to leave the workers idle

    def _make_job(self, index: int, placement: WorkerSpec, replacing: bool) -> Callable[..., Job]:
        """What makes the job of the worker of that number."""
        raise NotImplementedError

    def _start_workers(self) -> None:
        self.pool.start({index: self._assign(index, 0) for index in range(self.setup.workers)})

    def _first_to_reply(self, request: object) -> Reply:
        """Keeps every worker at this request, and at most one reply ahead of the learner."""
        if self._arrived:
            return self._arrived.popleft()
        self.pool.send_to_idle(request)
        index, reply = self._next_reply()
        self.pool.send(index, request)
        return reply

    def _next_reply(self) -> tuple[int, Reply]:
        return self.pool.next_reply()

    def _wait_until_idle(self) -> None:
        while self.pool.busy:
            self._arrived.append(self._next_reply()[1])

    def ask_envs(self, request: EnvRequest) -> list[object]:
        self._wait_until_idle()
        answers = [cloudpickle.loads(each) for _, each in self.pool.ask_all([request] * self.setup.workers)]
        for each in answers:
            if isinstance(each, Exception):
                raise each
        return [each for some in answers for each in some]

    def close(self) -> None:
        self.pool.close()

    def _assign(self, index: int, restarts: int) -> Assignment:
        placement = seen = self.setup.placements(attempt=restarts)[index]
        if self.setup.backend == "ray" and placement.device.type == "cuda":  # an actor sees only its own GPU
            seen = replace(placement, device=torch.device("cuda:0"))
        job = processes.pack(self._make_job(index, seen, restarts > 0))
        collection = None if self.collection is None else self.collection(seen)
        return Assignment(job, placement.seed, placement.device, collection)
