"""A worker's job, in the shape in which torchrl constructs and drives a collector."""

import pickle
from typing import Any

from torchrl.collectors import BaseCollector, Collector

from lightrl.distributed import processes
from lightrl.distributed.pool import Job, Reply


class JobCollector(Collector):
    """Of `Collector` it keeps only the interface."""

    packed_job: bytes
    policy = None
    _job: Job | None = None

    def __init__(self, shared: Any) -> None:
        BaseCollector.__init__(self)
        self._shared = shared

    def serve(self, order: Any) -> Reply:
        """The job is made for the first order, so that a failure in making it is reported like any other."""
        try:
            if self._job is None:
                self._job = pickle.loads(self.packed_job)(self._shared)
            return self._job.work(order)
        except Exception as error:
            return None, processes.describe_failure(error)

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        job, self._job = self._job, None  # torchrl calls this more than once
        if job is not None:
            job.close()

    def __repr__(self) -> str:
        return "lightrl worker"


def no_env() -> None:
    """torchrl wants a factory for each worker; our jobs make their own environments."""
