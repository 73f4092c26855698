"""A worker's job, in the shape in which torchrl constructs and drives a collector."""

from typing import Any

from torchrl.collectors import BaseCollector, Collector

from lightrl.distributed.protocol import JobRunner


class JobCollector(Collector):
    """Of `Collector` it keeps only the interface."""

    policy = None
    runner: JobRunner | None = None

    def __init__(self) -> None:
        BaseCollector.__init__(self)

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        if self.runner is not None:
            self.runner.close()

    def __repr__(self) -> str:
        return "lightrl worker"


def no_env() -> None:
    """torchrl wants a factory for each worker; our jobs make their own environments."""
