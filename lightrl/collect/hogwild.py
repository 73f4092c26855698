"""Workers that learn: each applies its own gradients to shared weights and optimiser state, without a lock.

The parent takes no step. It receives reports, and pauses the workers to evaluate and to save.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightrl.aliases import StateDict
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.source import CollectedBatch, Setup, WorkerSpec, add_totals
from lightrl.collect.tensor_collector import open_collector
from lightrl.collect.workers import WorkerSource, answer, speed_up_worker
from lightrl.distributed.pool import Interrupted
from lightrl.distributed.protocol import Job, Reply
from lightrl.distributed.weights import SharedTensors, tensors_of
from lightrl.envs.access import EnvRequest
from lightrl.errors import UsageError
from lightrl.fast import updates
from lightrl.runtime import text

Agent: TypeAlias = Any  # the algorithm, of which each worker has a copy
REPORT_SECONDS = 0.2


class Hogwild(WorkerSource):
    def __init__(self, agent: Agent, plan: RolloutPlan, setup: Setup) -> None:
        self.agent, self.plan = agent, plan
        self.description = f"{setup.describe_workers()} updating shared weights"
        # Tensors stay shared only as arguments of the process; through cloudpickle, workers would train copies.
        self._shared: list[SharedTensors] = []
        super().__init__(setup, self._shared)

    def start(self, state: StateDict | None = None) -> str | None:
        """Call after restoring: loading an optimiser's state replaces shared tensors with private ones."""
        agent = self.agent
        self._reported = torch.zeros(self.setup.workers, 2, dtype=torch.int64)  # frames and updates
        self._reported[0] = torch.tensor([agent.clock.frames, agent.clock.updates])  # so the rows add up to the clock
        for optimizer in agent.updater.optimizers(agent):
            _make_state(optimizer)
        self._layouts = [_layout_of(state) for state in _states(agent)]
        tensors = [self._reported, *tensors_of(agent), *(each for state in _states(agent) for each in _tensors(state))]
        if not SharedTensors.fit(tensors):
            raise UsageError(
                f"A3C's workers share {text.size(sum(each.nbytes for each in tensors))} of weights and moments, "
                "which /dev/shm has no room for. Enlarge it, in Docker with --shm-size, or use A2C."
            )
        self._shared.append(SharedTensors(tensors))
        self._counts, *views = self._shared[0].views()
        for tensor, view in zip(tensors[1:], views, strict=True):
            tensor.data = view
        self._start_workers()
        return None if state is None else "The environments start new episodes, because A3C's workers are not in step."

    def _make_job(self, index: int, placement: WorkerSpec, replacing: bool) -> Callable[..., Job]:
        self._counts[index] = self._reported[index]  # or the budget would look spent to the workers alone
        frames, keep_rollouts = max(self.setup.report_frames // self.setup.workers, 1), self.setup.rollouts_wanted
        return partial(_Learning, index, self.agent, self._layouts, self.plan, placement, frames, keep_rollouts)

    def fetch(self) -> CollectedBatch:
        return self._first_to_reply(None)[1]

    def pause(self) -> list[CollectedBatch]:
        with suppress(Interrupted):
            self._wait_until_idle()
        reports = [report for _, report in self._arrived]
        self._arrived.clear()
        return reports

    def _next_reply(self) -> tuple[int, Reply]:
        index, (_, report) = super()._next_reply()
        self._reported[index] += torch.tensor([report.frames, report.updates])
        return index, (None, report)

    def state_dict(self) -> StateDict:
        return {"collectors": None}


def _make_state(optimizer: Optimizer) -> None:
    """State that an optimiser made lazily would stay private to each worker."""
    parameters = _parameters(optimizer)
    unseen = [parameter for parameter in parameters if parameter.requires_grad and not optimizer.state[parameter]]
    if unseen:
        before = [parameter.detach().clone() for parameter in unseen]
        optimizer.zero_grad()
        for parameter in unseen:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        for parameter, value in zip(unseen, before, strict=True):
            parameter.detach().copy_(value)
            for tensor in _tensors(optimizer.state[parameter]):
                tensor.zero_()


def _states(agent: Agent) -> list[StateDict]:
    return [optimizer.state[each] for optimizer in agent.updater.optimizers(agent) for each in _parameters(optimizer)]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _tensors(state: StateDict) -> list[Tensor]:
    return [value for value in state.values() if isinstance(value, Tensor)]


def _layout_of(state: StateDict) -> StateDict:
    """With the class `Tensor` in the place of each tensor, which is shared."""
    return {key: Tensor if isinstance(value, Tensor) else value for key, value in state.items()}


def _attach(agent: Agent, layouts: list[StateDict], views: Iterator[Tensor]) -> None:
    """Makes the agent's optimiser steps land on the shared weights.

    Between steps it works on a private copy, which keeps other workers' writes out of its backward pass.
    """
    parameters = list(agent.parameters())
    private, common = [parameter.detach() for parameter in parameters], [next(views) for _ in parameters]

    def point_at(tensors: Sequence[Tensor]) -> None:
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.data = tensor

    def take_copy(*_: object) -> None:
        updates.copy_(private, common)
        point_at(private)

    for buffer in agent.buffers():
        buffer.data = next(views)
    for state, layout in zip(_states(agent), layouts, strict=True):
        state.update({key: next(views) if value is Tensor else value for key, value in layout.items()})
    for optimizer in agent.updater.optimizers(agent):
        optimizer.register_step_pre_hook(lambda *_: point_at(common))
        optimizer.register_step_post_hook(take_copy)


class _Learning:
    """A worker's job. For each request it learns until a report is due."""

    def __init__(
        self,
        index: int,
        agent: Agent,
        layouts: list[StateDict],
        plan: RolloutPlan,
        placement: WorkerSpec,
        report_frames: int,
        keep_rollouts: bool,
        shared: list[SharedTensors],
    ) -> None:
        counts, *views = shared[0].views()
        _attach(agent, layouts, iter(views))
        speed_up_worker(placement, agent)
        self.agent, self.collector = agent, open_collector(agent.policy, plan, placement)
        if self.collector.policy is not agent.policy:
            raise UsageError(
                "A3C's workers share their weights in CPU memory. For a simulator on a GPU use A2C or PPO."
            )
        self.report_frames, self.keep_rollouts = report_frames, keep_rollouts
        self.counts = counts.numpy()
        self.own_counts = self.counts[index]

    def work(self, request: EnvRequest | None) -> Reply:
        if request is not None:
            return answer(self.collector.ask, request)
        report, due = CollectedBatch(), time.monotonic() + REPORT_SECONDS
        while self._learn(report) and report.frames < self.report_frames and time.monotonic() < due:
            pass
        add_totals(report.metrics, self.agent.take_records())
        return None, report

    def _learn(self, report: CollectedBatch) -> bool:
        """One rollout and its update, unless the workers have spent the budget between them."""
        agent, clock = self.agent, self.agent.clock
        clock.frames, clock.updates = self.counts.sum(0).tolist()
        if clock.spent:
            time.sleep(0.02)  # the last reports are on their way
            return False
        self.collector.version = updates_before = clock.updates
        batch = self.collector.rollout()
        frames = self.collector.count_frames(batch)
        clock.frames += frames
        if self.keep_rollouts:
            report.rollouts.append(batch.clone())
        agent.updater.schedulers.catch_up(clock.updates)
        agent.update(batch)
        self.own_counts += frames, clock.updates - updates_before
        report.frames += frames
        report.updates += clock.updates - updates_before
        report.episodes += self.collector.episodes
        add_totals(report.metrics, self.collector.logged)
        return True

    def close(self) -> None:
        self.collector.close()
