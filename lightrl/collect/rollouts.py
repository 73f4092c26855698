"""Rollouts for one learner, collected in this process or by workers."""

import copy
from collections import deque
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from lightrl.collect.collector import ArrayCollector, RolloutPlan, count_frames
from lightrl.collect.source import CollectedBatch, Setup, Source, WorkerSpec, add_totals
from lightrl.collect.tensor_collector import on_host, open_collector
from lightrl.collect.workers import Workers, answer, speed_up_worker
from lightrl.distributed.pool import Interrupted
from lightrl.distributed.protocol import Reply
from lightrl.distributed.weights import CopiedWeights, SharedTensors, SharedWeights, tensors_of
from lightrl.envs import simulators
from lightrl.envs.access import EnvRequest
from lightrl.fast.networks import with_fast_paths
from lightrl.policies.base import Policy
from lightrl.runtime.seeding import global_state, restore_globals

_SAVE = "save"


def rollout_source(policy: Policy, plan: RolloutPlan, setup: Setup) -> Source:
    return WorkerRollouts(policy, plan, setup) if setup.workers else LocalRollouts(policy, plan, setup)


def _why_not_restored(state: Any, setup: Setup) -> str | None:
    if state["collectors"] is None:
        reason = "they could not be saved mid-episode"
    elif state["layout"] != [setup.workers, setup.num_envs, setup.asynchronous]:
        reason = "the workers or the number of environments changed"
    else:
        return None
    return f"The environments start new episodes, because {reason}."


def _source_state(collectors: list[dict[str, Any]], setup: Setup) -> dict[str, Any]:
    captured = collectors and all("pickle" in each for each in collectors)
    return {
        "layout": [setup.workers, setup.num_envs, setup.asynchronous],
        "collectors": collectors if captured else None,
    }


class LocalRollouts(Source):
    description = "in this process"

    def __init__(self, policy: Policy, plan: RolloutPlan, setup: Setup) -> None:
        self.policy, self.plan, self.setup = policy, plan, setup
        self.collector: ArrayCollector | None = None
        self._shortcuts = ExitStack()
        self._mid_rollout = False  # stays true if an environment raises

    def start(self, state: Any = None) -> str | None:
        (placement,) = self.setup.placements()
        shares_device = next(self.policy.parameters()).device == placement.device
        acting = self.policy if shares_device else copy.deepcopy(self.policy).to(placement.device)
        self._shortcuts.enter_context(with_fast_paths(acting))
        self.collector = open_collector(acting, self.plan, placement)
        lost = None if state is None else _why_not_restored(state, self.setup)
        if state is not None and not lost:
            self.collector.load_state_dict(state["collectors"][0])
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
        return CollectedBatch(
            batch, count_frames(batch), self.collector.episodes, [batch], metrics=dict(self.collector.logged)
        )

    def ask_envs(self, request: EnvRequest) -> list[Any]:
        assert self.collector is not None
        return self.collector.ask(request)

    def state_dict(self) -> Any:
        return _source_state(
            [] if self.collector is None or self._mid_rollout else [self.collector.state_dict()], self.setup
        )

    def close(self) -> None:
        self._shortcuts.close()
        if self.collector is not None:
            self.collector.close()


class WorkerRollouts(Source):
    """Synchronous workers each add their rows to every batch. Asynchronous ones deliver batches of their own.

    A worker copies the newest weights as it starts a rollout, so weights never change within one.
    """

    def __init__(self, policy: Policy, plan: RolloutPlan, setup: Setup) -> None:
        self.policy, self.plan, self.setup = policy, plan, setup
        self.description = setup.describe_workers("asynchronous" if setup.asynchronous else "synchronous")
        can_share = setup.backend == "local" and SharedTensors.fit(tensors_of(policy))
        self._shared = SharedWeights(policy) if can_share else None
        self.pool = Workers(setup, self._make_job, self._shared)
        self._states: list[Any] | None = None
        self._request: Any = None
        self._published = 0
        self._arrived: deque[Reply] = deque()  # rollouts that were waited for, to leave the workers idle

    def start(self, state: Any = None) -> str | None:
        lost = None if state is None else _why_not_restored(state, self.setup)
        self._states = None if state is None or lost else state["collectors"]
        self.pool.start_all()
        return lost

    def _make_job(self, index: int, placement: WorkerSpec, replacing: bool) -> Any:
        state = None if replacing or self._states is None else self._states[index]
        return partial(_Collecting, copy.deepcopy(self.policy).cpu(), self.plan, placement, state)

    def fetch(self) -> CollectedBatch:
        self._publish()
        if self.setup.asynchronous:
            batch, (episodes, metrics) = self._arrived.popleft() if self._arrived else self._next_rollout()
            assert batch is not None
            lag = self.setup.clock.updates - batch["collector", "policy_version"][:, 0]
            metrics["policy_lag"] = float(lag.sum()), len(lag)
        else:
            batches, info = zip(*self.pool.ask_all([self._request] * self.setup.workers), strict=True)
            batch, episodes, metrics = torch.cat(batches), [], {}
            for some, logged in info:
                episodes += some
                add_totals(metrics, logged)
        return CollectedBatch(batch, count_frames(batch), episodes, [batch], metrics=metrics)

    def _next_rollout(self) -> Reply:
        self.pool.send_to_idle(self._request)
        index, reply = self.pool.next_reply()
        self.pool.send(index, self._request)  # so each worker is at most one rollout ahead of the learner
        return reply

    def ask_envs(self, request: EnvRequest) -> list[Any]:
        while self.pool.busy:
            self._arrived.append(self.pool.next_reply()[1])
        return self.pool.ask_envs(request)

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

    def state_dict(self) -> Any:
        saved: list[Reply] = []
        if not (self.setup.asynchronous or self.pool.broken):
            with suppress(Interrupted):
                saved = self.pool.ask_all([_SAVE] * self.setup.workers)
        return _source_state([state for _, state in saved], self.setup)

    def close(self) -> None:
        self.pool.close()


class _Collecting:
    """A worker's job. A request is the weights to use, None for those in shared memory, or `_SAVE`."""

    def __init__(self, policy: Policy, plan: RolloutPlan, placement: WorkerSpec, state: Any, shared: Any) -> None:
        self._shortcuts = speed_up_worker(placement, policy)
        self.collector, self.shared = open_collector(policy.to(placement.device), plan, placement), shared
        if state is not None:
            self.collector.load_state_dict(state)
            restore_globals(state["generators"])

    def work(self, request: Any) -> Reply:
        collector = self.collector
        if isinstance(request, EnvRequest):
            return answer(collector.ask, request)
        if request == _SAVE:
            return None, {**collector.state_dict(), "generators": global_state()}
        collector.version = (request or self.shared).copy_into(collector.policy)
        return on_host(collector.rollout()), (collector.episodes, dict(collector.logged))

    def close(self) -> None:
        self._shortcuts.close()
        self.collector.close()
        simulators.close_all()
