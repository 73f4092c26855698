"""Workers that learn: each applies its own gradients to shared weights and optimiser state, without a lock.

The parent takes no step. It receives reports, and pauses the workers to evaluate and to save.
"""

import pickle
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightrl.collect import processes
from lightrl.collect.collector import ArrayCollector, RolloutPlan, count_frames
from lightrl.collect.source import Delivery, Setup, Source
from lightrl.errors import RunError

if TYPE_CHECKING:
    from lightrl.algorithms.agent import Agent

REPORT_SECONDS = 0.2
PAUSE_TIMEOUT = 300.0


class Hogwild(Source):
    def __init__(self, agent: "Agent", plan: RolloutPlan, setup: Setup) -> None:
        self.agent, self.plan, self.setup = agent, plan, setup
        self.description = f"in {setup.workers} worker{'s' * (setup.workers > 1)} updating shared weights"
        self._processes: list[Any] = []
        self._pipes: list[Any] = []
        self._paused = True

    def start(self, state: Any = None) -> str | None:
        """Call after restoring: loading an optimiser's state replaces shared tensors with private ones."""
        agent, setup = self.agent, self.setup
        jobs = [processes.pack((agent, self.plan, placement)) for placement in setup.placements()]
        # Tensors stay shared only as arguments of the process; through cloudpickle, workers would train copies.
        shared = {
            "parameters": [parameter.detach().share_memory_() for parameter in agent.parameters()],
            "buffers": [buffer.share_memory_() for buffer in agent.buffers()],
            "optimizers": [_share_state(optimizer) for optimizer in agent.all_optimizers()],
            "counts": torch.zeros(setup.workers, 2, dtype=torch.int64).share_memory_(),  # frames and updates
        }
        reporting = (max(setup.report_frames // setup.workers, 1), setup.rollouts_wanted)
        context = torch.multiprocessing.get_context("spawn")
        with processes.spawning():
            for index in range(setup.workers):
                ours, theirs = context.Pipe()
                process = context.Process(target=_work, args=(index, theirs, shared, *reporting))
                process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)
        # Sent afterwards, because `start` blocks on large arguments until the worker has done its imports.
        for pipe, job in zip(self._pipes, jobs, strict=True):
            self._send(pipe, job)
        for pipe in self._pipes:
            self._receive(pipe)
        return None if state is None else "The environments start new episodes, because A3C's workers are not in step."

    def fetch(self) -> Delivery:
        if self._paused:
            self._tell_all("run")
            self._paused = False
        ready = wait(self._pipes)
        pipe = min(ready, key=self._pipes.index)
        self._pipes.append(self._pipes.pop(self._pipes.index(pipe)))  # take turns, so that no worker waits to be heard
        return self._receive(pipe)

    def pause(self) -> list[Delivery]:
        if self._paused:
            return []
        self._tell_all("pause")
        self._paused = True
        reports = []
        for pipe in self._pipes:
            while (report := self._receive(pipe, PAUSE_TIMEOUT)) != "paused":
                reports.append(report)
        return reports

    def state_dict(self) -> Any:
        return {"collectors": None}

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        processes.end_processes(self._processes, patience=3.0)
        self._pipes, self._processes = [], []

    def _tell_all(self, command: str) -> None:
        for pipe in self._pipes:
            self._send(pipe, command)

    def _send(self, pipe: Connection, message: Any) -> None:
        try:
            pipe.send(message)
        except OSError:
            while True:  # its last words, or the lack of them, raise the cause
                self._receive(pipe)

    def _receive(self, pipe: Any, timeout: float | None = None) -> Any:
        try:
            if not pipe.poll(timeout):
                raise RunError(f"A worker did not answer for {timeout:.0f} s. Its environment may be stuck.")
            message = pickle.loads(pipe.recv_bytes())
        except (EOFError, OSError):
            wait([process.sentinel for process in self._processes], timeout=1.0)
            codes = ", ".join(str(process.exitcode) for process in self._processes if not process.is_alive())
            raise RunError(
                f"A worker process died (exit code {codes}), as when it runs out of memory or a simulator crashes."
            ) from None
        if isinstance(message, Exception):
            raise message
        return message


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


def _work(index: int, pipe: Connection, shared: dict[str, Any], report_frames: int, rollouts_wanted: bool) -> None:
    def send(message: Any) -> None:
        pipe.send_bytes(pickle.dumps(message))  # plain pickle: torch's would open a shared-memory file a tensor

    collector = None
    try:
        agent, plan, placement = pickle.loads(pipe.recv())
        processes.become_worker(placement.seed)
        _attach(agent, shared)
        collector = ArrayCollector(agent.policy, plan, placement)
        learner = _Learner(index, agent, collector, shared["counts"].numpy(), rollouts_wanted)
        send("paused")
        while pipe.recv() == "run":
            reported_at = time.monotonic()
            while not pipe.poll() and learner.learn():
                if learner.report.frames >= report_frames or time.monotonic() - reported_at > REPORT_SECONDS:
                    send(learner.take_report())
                    reported_at = time.monotonic()
            if learner.report.frames:
                send(learner.take_report())
            pipe.recv()
            send("paused")
    except Exception as error:
        try:
            send(processes.describe_failure(error, f"Worker {index}"))
        except OSError:
            return  # the parent has closed the pipe, which is how a run ends
    finally:
        if collector is not None:
            collector.shutdown()


class _Learner:
    def __init__(self, index: int, agent: "Agent", collector: ArrayCollector, counts: Any, keep_rollouts: bool) -> None:
        self.agent, self.collector, self.keep_rollouts = agent, collector, keep_rollouts
        self.counts, self.own_counts = counts, counts[index]
        self.start = agent.clock.frames, agent.clock.updates
        self.report = Delivery()

    def learn(self) -> bool:
        """One rollout and its update, unless the workers have spent the budget between them."""
        agent, clock = self.agent, self.agent.clock
        clock.frames, clock.updates = (self.counts.sum(0) + self.start).tolist()
        if clock.spent:
            return False
        self.collector.version = updates_before = clock.updates
        batch = self.collector.rollout()
        frames = count_frames(batch)
        clock.frames += frames
        if self.keep_rollouts:
            self.report.rollouts.append(batch.clone())
        agent.update(batch)
        self.own_counts += frames, clock.updates - updates_before
        self.report.frames += frames
        self.report.updates += clock.updates - updates_before
        self.report.episodes += self.collector.episodes
        return True

    def take_report(self) -> Delivery:
        report, self.report = self.report, Delivery()
        report.metrics = self.agent.take_records()
        return report
