"""Scored populations, as a source of batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from lightrl.collect.scoring import Generation
from lightrl.collect.source import CollectedBatch, Setup, Source, WorkerSpec
from lightrl.collect.workers import WorkerSource
from lightrl.distributed.protocol import Job
from lightrl.envs.access import EnvRequest
from lightrl.envs.objective import Objective
from lightrl.errors import RunError
from lightrl.runtime.seeding import derive_seed


class Generations(WorkerSource):
    """A batch has a row for each candidate: `candidate`, and what its job found. Nothing lasts between them.

    Args:
        ask: gives the next [size, n] candidates.
        job: given a worker's share of them and its device, returns what makes its job.
        scaler: a module whose state goes with each request.
    """

    def __init__(
        self,
        ask: Callable[[], np.ndarray],
        size: int,
        job: Callable[[range, torch.device], Callable[[Any], Job]],
        scaler: nn.Module,
        setup: Setup,
    ) -> None:
        super().__init__(setup)
        self.ask, self.job, self.scaler = ask, job, scaler
        count = max(setup.workers, 1)
        self.shares = [range(size * index // count, size * (index + 1) // count) for index in range(count)]
        self.description = setup.describe_workers() if setup.workers else "in this process"
        self._own: Any = None  # the one job, if there are no workers
        self._warned = False

    def describe(self, setup: Setup) -> tuple[str, str]:
        return "scoring", f"{self.shares[-1].stop} candidates a generation, {self.description}"

    def start(self, state: Any = None) -> None:
        if self.setup.workers:
            self._start_workers()
        else:
            self._own = self.job(self.shares[0], self.setup.devices[0])(None)
        for change in self.setup.env_changes:
            self.ask_envs(change)

    def _make_job(self, index: int, placement: WorkerSpec, replacing: bool) -> Callable[[Any], Job]:
        return self.job(self.shares[index], placement.device)

    def fetch(self) -> CollectedBatch:
        candidates, seed = self.ask(), derive_seed(self.setup.seed, "generation", self.setup.clock.updates)
        scaler = {name: tensor.numpy(force=True) for name, tensor in self.scaler.state_dict().items()}
        requests = [
            Generation(candidates[share.start : share.stop], seed, scaler, tuple(self.setup.env_changes))
            for share in self.shares
        ]
        replies = self.pool.ask_all(requests) if self.setup.workers else [self._own.work(requests[0])]
        scores, played = zip(*replies, strict=True)
        batch: Any = torch.cat(scores)
        batch["candidate"] = torch.from_numpy(candidates)
        metrics = self._demote_non_finite(batch["cost"])
        return CollectedBatch(
            batch, int(batch["frames"].sum()), [each for some in played for each in some], metrics=metrics
        )

    def ask_envs(self, request: EnvRequest) -> list[Any]:
        if isinstance(self.setup.env, Objective):
            return Source.ask_envs(self, request)  # which says that there are none
        return super().ask_envs(request) if self.setup.workers else self._own.ask(request)

    def _demote_non_finite(self, cost: torch.Tensor) -> dict[str, tuple[float, int]]:
        broken = ~cost.isfinite()
        where = f"in generation {self.setup.clock.updates + 1} on {self.setup.env}"
        if broken.all():
            raise RunError(f"Every candidate's fitness was NaN or infinite {where}. Nothing was learned from them.")
        if broken.any() and not self._warned:
            self._warned = True
            self.setup.supervision.say(
                f"{int(broken.sum())} of {len(cost)} candidates had a NaN or infinite fitness {where}. Such candidates "
                "rank last, and are counted in nan_fitness."
            )
        cost[broken] = torch.inf
        return {"nan_fitness": (float(broken.sum()), 1)} if broken.any() else {}

    def close(self) -> None:
        super().close()
        if self._own is not None:
            self._own.close()
