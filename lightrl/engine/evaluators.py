"""Processes that score checkpoints while training goes on."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.stored_weights import restore
from lightrl.aliases import Results
from lightrl.collect.evaluation import EvaluationOptions
from lightrl.distributed import processes
from lightrl.distributed.pipe_transport import PipeTransport
from lightrl.distributed.pool import WorkerPool
from lightrl.distributed.protocol import Assignment, Job, Reply
from lightrl.engine.plan import RunPlan
from lightrl.engine.settings import EngineSettings
from lightrl.envs.factory import Task
from lightrl.fast import switch
from lightrl.runtime.seeding import derive_seed
from lightrl.storage import checkpoint

_WAITING_EACH = 2  # beyond this many snapshots for each evaluator, training waits


def evaluate(
    algorithm: Algorithm, env: Task, settings: EngineSettings, on_step: Callable[[], None] = lambda: None
) -> Results:
    """The run's evaluation at the algorithm's frame count."""
    seed = derive_seed(settings.seed, "evaluation", algorithm.clock.frames)
    options = EvaluationOptions(settings.eval_epsilon, settings.eval_num_envs, on_step)
    with options.in_force(), switch.fast_paths(settings.fast_paths):
        return algorithm.evaluate(env, settings.eval_episodes, seed, greedy=True, max_steps=settings.eval_max_steps)


class Evaluators:
    """Returns results in the order of their snapshots.

    Attributes:
        pending: the frame counts of the snapshots whose results have not been returned.
    """

    def __init__(self, plan: RunPlan, algorithm: Algorithm, path_of: Callable[[int], Path]) -> None:
        settings = replace(plan.settings, callbacks=(), loggers=())
        self._assignments = {
            index: Assignment.of(partial(_Scoring, algorithm.replace(), plan.eval_env, settings, device), index, device)
            for index, device in enumerate(plan.evaluators)
        }
        self._pool, self._path_of = WorkerPool(PipeTransport(patience=0.5)), path_of
        self.pending: deque[int] = deque()
        self._given: dict[int, int] = {}  # by evaluator, the frames that it is scoring
        self._results: dict[int, Results] = {}

    def __len__(self) -> int:
        return len(self._assignments)

    def start(self) -> None:
        self._pool.start(self._assignments)

    def results(self, *, all_of_them: bool, unless: Callable[[], bool]) -> Iterator[tuple[int, Results]]:
        """Those that are ready, or that must be waited for while `unless()` is false."""
        while self.pending:
            must_wait = (all_of_them or len(self.pending) > _WAITING_EACH * len(self)) and not unless()
            if self.pending[0] in self._results:
                frames = self.pending.popleft()
                yield frames, self._results.pop(frames)
            elif not self._exchange(0.1 if must_wait else 0.0) and not must_wait:
                return

    def _exchange(self, seconds: float) -> bool:
        """Gives idle evaluators work, and returns whether a result has come."""
        waiting = [each for each in self.pending if each not in self._results and each not in self._given.values()]
        for index, frames in zip(self._pool.idle(), waiting, strict=False):
            self._given[index] = frames
            self._pool.send(index, self._path_of(frames))
        if (replied := self._pool.poll(seconds)) is None:
            return False
        index, (_, info) = replied
        if isinstance(info, Exception):
            raise processes.fatal(info, "An evaluator")
        self._results[self._given.pop(index)] = info
        return True

    def close(self) -> None:
        self._pool.close()


@dataclass
class _Scoring(Job):
    algorithm: Algorithm
    env: Task
    settings: EngineSettings
    device: torch.device
    send_heartbeat: Callable[[float], None]

    def work(self, request: Path) -> Reply:
        self._next_heartbeat = 0.0
        restore(self.algorithm, checkpoint.read(request))
        return None, evaluate(self.algorithm.to(self.device), self.env, self.settings, self._show_life)

    def _show_life(self) -> None:
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + self.settings.worker_timeout / 10
            self.send_heartbeat(self.settings.worker_timeout)
