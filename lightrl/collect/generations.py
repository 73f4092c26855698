"""Scored populations, as a source of batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from lightrl.collect.scoring import Generation
from lightrl.collect.source import CollectedBatch, Setup, Source, WorkerSpec
from lightrl.collect.workers import Workers
from lightrl.distributed.protocol import Job
from lightrl.envs.access import EnvRequest
from lightrl.envs.objective import Objective
from lightrl.errors import RunError
from lightrl.runtime.seeding import derive_seed


class Generations(Source):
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
        self.ask, self.job, self.scaler, self.setup = ask, job, scaler, setup
        count = max(setup.workers, 1)
        self.shares = [range(size * index // count, size * (index + 1) // count) for index in range(count)]
        self.description = setup.describe_workers() if setup.workers else "in this process"
        self.pool = Workers(setup, self._make_job) if setup.workers else None
        self._own: Any = None
        self._warned = False

    def describe(self, setup: Setup) -> tuple[str, str]:
        return "scoring", f"{self.shares[-1].stop} candidates a generation, {self.description}"

    def start(self, state: Any = None) -> None:
        if self.pool is None:
            self._own = self.job(self.shares[0], self.setup.devices[0])(None)
        else:
            self.pool.start_all()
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
        replies = [self._own.work(requests[0])] if self.pool is None else self.pool.ask_all(requests)
        scores, played = zip(*replies, strict=True)
        batch: Any = torch.cat(scores)
        batch["candidate"] = torch.from_numpy(candidates)
        metrics = self._demote_non_finite(batch["cost"])
        return CollectedBatch(
            batch, int(batch["frames"].sum()), [each for some in played for each in some], metrics=metrics
        )

    def ask_envs(self, request: EnvRequest) -> list[Any]:
        if isinstance(self.setup.env, Objective):
            return super().ask_envs(request)
        return self._own.ask(request) if self.pool is None else self.pool.ask_envs(request)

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
        for part in (self._own, self.pool):
            if part is not None:
                part.close()
