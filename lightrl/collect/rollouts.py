"""Rollouts for one learner, collected in this process or by workers."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from tensordict import TensorDict

from lightrl.aliases import StateDict
from lightrl.collect.collector import ArrayCollector, RolloutPlan
from lightrl.collect.source import CollectedBatch, Setup, Source, WorkerSpec, add_totals
from lightrl.collect.tensor_collector import open_collector
from lightrl.collect.workers import WorkerSource, answer, speed_up_worker
from lightrl.distributed.pool import Interrupted
from lightrl.distributed.processes import Packed
from lightrl.distributed.protocol import Collection, Job, Reply
from lightrl.distributed.weights import CopiedWeights, SharedTensors, SharedWeights, tensors_of
from lightrl.envs import simulators
from lightrl.envs.access import EnvRequest
from lightrl.fast.networks import with_fast_paths
from lightrl.policies.base import Policy
from lightrl.runtime.seeding import global_state, restore_globals

_SAVE = "save"


def rollout_source(policy: Policy, plan: RolloutPlan, setup: Setup) -> Source:
    return WorkerRollouts(policy, plan, setup) if setup.workers else LocalRollouts(policy, plan, setup)


def _saved_collectors(state: StateDict | None, setup: Setup) -> tuple[list[StateDict], str | None]:
    """Their states if they can go on, and otherwise what to tell the user."""
    if state is None:
        return [], None
    if state["collectors"] is None:
        reason = "they could not be saved mid-episode"
    elif state["layout"] != [setup.workers, setup.num_envs, setup.asynchronous]:
        reason = "the workers or the number of environments changed"
    else:
        return state["collectors"], None
    return [], f"The environments start new episodes, because {reason}."


def _source_state(collectors: list[StateDict], setup: Setup) -> StateDict:
    captured = collectors and all("pickle" in each for each in collectors)
    layout = [setup.workers, setup.num_envs, setup.asynchronous]
    return {"layout": layout, "collectors": collectors if captured else None}


def _report(collector: ArrayCollector, batch: TensorDict) -> CollectedBatch:
    """All but the batch, which travels apart from a worker. It spares the learner a read from its device."""
    return CollectedBatch(None, collector.count_frames(batch), collector.episodes, metrics=dict(collector.logged))


class LocalRollouts(Source):
    description = "in this process"

    def __init__(self, policy: Policy, plan: RolloutPlan, setup: Setup) -> None:
        self.policy, self.plan, self.setup = policy, plan, setup
        self.collector: ArrayCollector | None = None
        self._shortcuts = ExitStack()
        self._mid_rollout = False  # stays true if an environment raises

    def start(self, state: StateDict | None = None) -> str | None:
        (placement,) = self.setup.placements()
        shares_device = next(self.policy.parameters()).device == placement.device
        acting = self.policy if shares_device else copy.deepcopy(self.policy).to(placement.device)
        self._shortcuts.enter_context(with_fast_paths(acting))
        self.collector = open_collector(acting, self.plan, placement)
        saved, lost = _saved_collectors(state, self.setup)
        if saved:
            self.collector.load_state_dict(saved[0])
        return lost

    def fetch(self) -> CollectedBatch:
        assert self.collector is not None
        acting = self.collector.policy
        if acting is not self.policy:
            acting.load_state_dict(self.policy.state_dict())
        self.collector.version = self.setup.clock.updates
        self._mid_rollout = True
        batch = self.collector.rollout()
        self._mid_rollout = False
        collected = _report(self.collector, batch)
        collected.batch, collected.rollouts = batch, [batch]
        return collected

    def ask_envs(self, request: EnvRequest) -> list[object]:
        assert self.collector is not None
        return self.collector.ask(request)

    def state_dict(self) -> StateDict:
        if self.collector is None or self._mid_rollout:
            return _source_state([], self.setup)
        return _source_state([self.collector.state_dict()], self.setup)

    def close(self) -> None:
        self._shortcuts.close()
        if self.collector is not None:
            self.collector.close()


class WorkerRollouts(WorkerSource):
    """Synchronous workers each add their rows to every batch. Asynchronous ones deliver batches of their own.

    A worker copies the newest weights as it starts a rollout, so weights never change within one.
    """

    def __init__(self, policy: Policy, plan: RolloutPlan, setup: Setup) -> None:
        self.policy, self.plan = policy, plan
        self.description = setup.describe_workers("asynchronous" if setup.asynchronous else "synchronous")
        can_share = setup.backend == "local" and SharedTensors.fit(tensors_of(policy))
        self._shared = SharedWeights(policy) if can_share else None
        super().__init__(setup, self._shared, self._collection)
        self._states: list[StateDict] = []
        self._request: object = None
        self._published = 0

    def start(self, state: StateDict | None = None) -> str | None:
        self._states, lost = _saved_collectors(state, self.setup)
        self._start_workers()
        return lost

    def _make_job(self, index: int, placement: WorkerSpec, replacing: bool) -> Callable[..., Job]:
        state = self._states[index] if self._states and not replacing else None
        return partial(_Collecting, self.plan, state)

    def _collection(self, placement: WorkerSpec) -> Collection:
        policy = copy.deepcopy(self.policy).cpu()
        return Collection(Packed(placement.make), Packed(lambda: policy), placement.num_envs * self.plan.steps)

    def fetch(self) -> CollectedBatch:
        self._publish()
        if self.setup.asynchronous:
            batch, (report, version) = self._first_to_reply(self._request)
            assert batch is not None
            report.metrics["policy_lag"] = float(self.setup.clock.updates - version) * len(batch), len(batch)
            return replace(report, batch=batch, rollouts=[batch])
        batches, reports = zip(*self.pool.ask_all([self._request] * self.setup.workers), strict=True)
        if any(each.device is not None for each in batches):  # the others are of workers on the CPU
            batches = tuple(each.to(self.setup.learner_device) for each in batches)
        batch = torch.cat(batches)
        collected = CollectedBatch(batch, rollouts=[batch])
        for report, _ in reports:
            collected.frames += report.frames
            collected.episodes += report.episodes
            add_totals(collected.metrics, report.metrics)
        return collected

    def _publish(self) -> None:
        updates, every = self.setup.clock.updates, self.setup.publish_every
        # Exploration settings travel with the weights, and change during warm-up too.
        if every == 1 or not self._published or updates // every > self._published // every:
            if self._shared is None:
                self._request = self.pool.transport.broadcast(CopiedWeights(self.policy, updates))
            else:
                self._shared.publish(self.policy, updates)
            self._published = updates

    def is_ready(self) -> bool:
        return bool(self._arrived) or not self.pool.busy or self.pool.is_ready()

    def state_dict(self) -> StateDict:
        saved: list[Reply] = []
        if not (self.setup.asynchronous or self.pool.broken):
            with suppress(Interrupted):
                saved = self.pool.ask_all([_SAVE] * self.setup.workers)
        return _source_state([state for _, state in saved], self.setup)


class _Collecting:
    """A worker's job. A request is the weights to use, None for those in shared memory, or `_SAVE`."""

    def __init__(self, plan: RolloutPlan, state: StateDict | None, shared: SharedWeights, given: Collection) -> None:
        placement: WorkerSpec = given.make_envs.unpack().__self__  # the loop also needs its seeds and its numbering
        policy = cast(Policy, given.make_policy())
        plan = replace(plan, steps=given.frames_per_batch // placement.num_envs)
        speed_up_worker(placement, policy)
        self.collector, self.shared = open_collector(policy.to(placement.device), plan, placement), shared
        if state is not None:
            self.collector.load_state_dict(state)
            restore_globals(state["generators"])

    def work(self, request: CopiedWeights | EnvRequest | str | None) -> Reply:
        collector = self.collector
        if isinstance(request, EnvRequest):
            return answer(collector.ask, request)
        if isinstance(request, str):
            return None, {**collector.state_dict(), "generators": global_state()}
        collector.version = (request or self.shared).copy_into(collector.policy)
        batch = collector.rollout()
        return batch, (_report(collector, batch), collector.version)

    def close(self) -> None:
        self.collector.close()
        simulators.close_all()
