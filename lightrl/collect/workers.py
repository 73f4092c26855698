"""The pool of a source that has workers."""

from collections.abc import Callable
from dataclasses import replace

import cloudpickle
import torch

from lightrl.collect.source import Setup, WorkerSpec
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


class Workers(WorkerPool):
    """One for each of the setup's placements, replaced if it is lost.

    Args:
        make_job: given a worker's number, its placement and whether it replaces another, returns what makes its job.
        shared: what jobs are made from. Ray's actors get None.
        collection: for workers that collect rollouts, what torchrl's collector is given for a placement.
    """

    def __init__(
        self,
        setup: Setup,
        make_job: Callable[[int, WorkerSpec, bool], Callable[..., Job]],
        shared: object = None,
        collection: Callable[[WorkerSpec], Collection] | None = None,
    ) -> None:
        self.setup, self.make_job, self.collection = setup, make_job, collection
        transport: Transport
        if setup.backend == "ray":
            from lightrl.distributed.ray_transport import RayActors

            transport = RayActors(setup.ray_address, [each.device for each in setup.placements()])
        elif collection is None:
            transport = PipeTransport(shared=shared)
        else:
            from lightrl.distributed.torchrl_transport import LocalWorkers

            transport = LocalWorkers(setup.workers, shared, setup.learner_device)
        super().__init__(transport, setup.supervision, self._assign)

    def start_all(self) -> None:
        self.start({index: self._assign(index, 0) for index in range(self.setup.workers)})

    def ask_envs(self, request: EnvRequest) -> list[object]:
        """Every worker must be idle."""
        answers = [cloudpickle.loads(each) for _, each in self.ask_all([request] * self.setup.workers)]
        for each in answers:
            if isinstance(each, Exception):
                raise each
        return [each for some in answers for each in some]

    def _assign(self, index: int, restarts: int) -> Assignment:
        placement = seen = self.setup.placements(attempt=restarts)[index]
        if self.setup.backend == "ray" and placement.device.type == "cuda":  # an actor sees only its own GPU
            seen = replace(placement, device=torch.device("cuda:0"))
        job = processes.pack(self.make_job(index, seen, restarts > 0))
        collection = None if self.collection is None else self.collection(seen)
        return Assignment(job, placement.seed, placement.device, collection)
