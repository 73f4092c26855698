"""Workers that learn: each applies its own gradients to shared weights and optimiser state, without a lock.

The parent takes no step. It receives reports, and pauses the workers to evaluate and to save.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightrl.collect.collector import ArrayCollector, RolloutPlan, count_frames
from lightrl.collect.source import Delivery, Placement, Setup, Source
from lightrl.distributed.pool import Interrupted, Reply, WorkerPool
from lightrl.runtime.clock import Clock

if TYPE_CHECKING:
    from lightrl.algorithms.agent import Agent

REPORT_SECONDS = 0.2


class Hogwild(Source):
    def __init__(self, agent: "Agent", plan: RolloutPlan, setup: Setup) -> None:
        self.agent, self.plan, self.setup = agent, plan, setup
        self.description = f"{setup.describe_workers()} updating shared weights"
        # Tensors stay shared only as arguments of the process; through cloudpickle, workers would train copies.
        self._shared: dict[str, Any] = {}
        self.pool = WorkerPool(setup, self._brief, self._shared)

    def start(self, state: Any = None) -> str | None:
        """Call after restoring: loading an optimiser's state replaces shared tensors with private ones."""
        agent = self.agent
        self._start = replace(agent.clock)
        self._reported = torch.zeros(self.setup.workers, 2, dtype=torch.int64)  # frames and updates
        self._shared.update(
            parameters=[parameter.detach().share_memory_() for parameter in agent.parameters()],
            buffers=[buffer.share_memory_() for buffer in agent.buffers()],
            optimizers=[_share_state(optimizer) for optimizer in agent.all_optimizers()],
            counts=self._reported.clone().share_memory_(),
        )
        self.pool.start()
        return None if state is None else "The environments start new episodes, because A3C's workers are not in step."

    def _brief(self, index: int, placement: Placement, replacing: bool) -> Any:
        self._shared["counts"][index] = self._reported[index]  # or the budget would look spent to the workers alone
        reporting = (max(self.setup.report_frames // self.setup.workers, 1), self.setup.rollouts_wanted)
        return partial(_Learning, index, self.agent, self.plan, placement, self._start, *reporting)

    def fetch(self) -> Delivery:
        self.pool.send_to_idle(None)
        index, report = self._next_report()
        self.pool.send(index, None)
        return report

    def pause(self) -> list[Delivery]:
        reports = []
        with suppress(Interrupted):
            while self.pool.busy:
                reports.append(self._next_report()[1])
        return reports

    def _next_report(self) -> tuple[int, Delivery]:
        index, (_, report) = self.pool.next_reply()
        self._reported[index] += torch.tensor([report.frames, report.updates])
        return index, report

    def state_dict(self) -> Any:
        return {"collectors": None}

    def close(self) -> None:
        self.pool.close()


def _share_state(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each parameter's state in shared memory. State that optimisers make lazily would stay private to each worker."""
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
    for parameter in parameters:
        for tensor in _tensors(optimizer.state[parameter]):
            tensor.share_memory_()
    return [optimizer.state[parameter] for parameter in parameters]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _tensors(state: dict[str, Any]) -> list[Tensor]:
    return [value for value in state.values() if isinstance(value, Tensor)]


def _attach(agent: "Agent", shared: dict[str, Any]) -> None:
    """Makes the agent's optimiser steps land on the shared weights.

    Between steps it works on a private copy, which keeps other workers' writes out of its backward pass.
    """
    parameters = list(agent.parameters())
    private = [parameter.detach() for parameter in parameters]

    def point_at(tensors: Sequence[Tensor]) -> None:
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.data = tensor

    def take_copy(*_: Any) -> None:
        torch._foreach_copy_(private, shared["parameters"])
        point_at(private)

    for buffer, shared_buffer in zip(agent.buffers(), shared["buffers"], strict=True):
        buffer.data = shared_buffer
    for optimizer, states in zip(agent.all_optimizers(), shared["optimizers"], strict=True):
        optimizer.state.update(zip(_parameters(optimizer), states, strict=True))
        optimizer.register_step_pre_hook(lambda *_: point_at(shared["parameters"]))
        optimizer.register_step_post_hook(take_copy)


class _Learning:
    """A worker's job. For each order it learns until a report is due."""

    def __init__(
        self,
        index: int,
        agent: "Agent",
        plan: RolloutPlan,
        placement: Placement,
        start: Clock,
        report_frames: int,
        keep_rollouts: bool,
        shared: dict[str, Any],
    ) -> None:
        _attach(agent, shared)
        self.agent, self.collector = agent, ArrayCollector(agent.policy, plan, placement)
        self.start, self.report_frames, self.keep_rollouts = (start.frames, start.updates), report_frames, keep_rollouts
        self.counts = shared["counts"].numpy()
        self.own_counts = self.counts[index]

    def work(self, order: None) -> Reply:
        report, due = Delivery(), time.monotonic() + REPORT_SECONDS
        while self._learn(report) and report.frames < self.report_frames and time.monotonic() < due:
            pass
        report.metrics = self.agent.take_records()
        return None, report

    def _learn(self, report: Delivery) -> bool:
        """One rollout and its update, unless the workers have spent the budget between them."""
        agent, clock = self.agent, self.agent.clock
        clock.frames, clock.updates = (self.counts.sum(0) + self.start).tolist()
        if clock.spent:
            time.sleep(0.02)  # the last reports are on their way
            return False
        self.collector.version = updates_before = clock.updates
        batch = self.collector.rollout()
        frames = count_frames(batch)
        clock.frames += frames
        if self.keep_rollouts:
            report.rollouts.append(batch.clone())
        agent.update(batch)
        self.own_counts += frames, clock.updates - updates_before
        report.frames += frames
        report.updates += clock.updates - updates_before
        report.episodes += self.collector.episodes
        return True

    def close(self) -> None:
        self.collector.close()
