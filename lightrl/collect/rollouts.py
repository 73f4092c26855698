"""Rollouts for one learner, collected in this process or by torchrl's multi-process collectors."""

import copy
import os
import pickle
import queue
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from tensordict import TensorDict
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector

from lightrl.collect import processes
from lightrl.collect.collector import ArrayCollector, RolloutPlan, can_restore, count_frames
from lightrl.collect.source import Delivery, Setup, Source
from lightrl.collect.weights import SharedWeights
from lightrl.errors import RunError
from lightrl.networks.policy import Policy
from lightrl.randomness import global_state, restore_globals


def rollout_source(policy: Policy, plan: RolloutPlan, setup: Setup) -> Source:
    return WorkerRollouts(policy, plan, setup) if setup.workers else LocalRollouts(policy, plan, setup)


def _why_not_restored(state: Any, setup: Setup) -> str | None:
    if state["collectors"] is None:
        reason = "they could not be saved mid-episode"
    elif state["layout"] != [setup.workers, setup.num_envs, setup.asynchronous]:
        reason = "the workers or the number of environments changed"
    elif not can_restore(state["collectors"][0]):
        reason = "their saved state does not load with the packages installed here"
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

    def start(self, state: Any = None) -> str | None:
        (placement,) = self.setup.placements()
        shares_device = next(self.policy.parameters()).device == placement.device
        acting = self.policy if shares_device else copy.deepcopy(self.policy).to(placement.device)
        self.collector = ArrayCollector(acting, self.plan, placement)
        self._batches = iter(self.collector)
        lost = None if state is None else _why_not_restored(state, self.setup)
        if state is not None and not lost:
            self.collector.load_state_dict(state["collectors"][0])
        return lost

    def fetch(self) -> Delivery:
        assert self.collector is not None
        acting = self.collector.policy
        if acting is not self.policy:
            acting.load_state_dict(self.policy.state_dict())
        self.collector.version = self.setup.clock.updates
        batch = next(self._batches)
        return Delivery(batch, count_frames(batch), self.collector.episodes, [batch])

    def state_dict(self) -> Any:
        return _source_state([] if self.collector is None else [self.collector.state_dict()], self.setup)

    def close(self) -> None:
        if self.collector is not None:
            self.collector.shutdown()


class WorkerRollouts(Source):
    """Synchronous workers each add their rows to every batch. Asynchronous ones deliver batches of their own.

    A worker copies the newest weights as it starts a rollout, so weights never change within one.
    """

    def __init__(self, policy: Policy, plan: RolloutPlan, setup: Setup) -> None:
        self.policy, self.plan, self.setup = policy, plan, setup
        mode = "asynchronous" if setup.asynchronous else "synchronous"
        self.description = f"in {setup.workers} {mode} worker{'s' * (setup.workers > 1)}"
        self.collector: Any = None
        self._outboxes: list[Any] = []
        self._published = 0

    def start(self, state: Any = None) -> str | None:
        setup, placements = self.setup, self.setup.placements()
        lost = None if state is None else _why_not_restored(state, setup)
        states = [None] * setup.workers if state is None or lost else state["collectors"]
        self._weights = SharedWeights(self.policy)
        self._first_envs = [placement.first_env for placement in placements]
        # Episodes and errors have no fixed shape, so they travel beside torchrl's shared buffers.
        self._outboxes = [torch.multiprocessing.get_context("spawn").Queue() for _ in placements]
        policy = copy.deepcopy(self.policy).cpu()
        jobs = [
            {"job": processes.pack((policy, self.plan, placement, saved)), "weights": self._weights, "outbox": outbox}
            for placement, saved, outbox in zip(placements, states, self._outboxes, strict=True)
        ]
        kind = _AsyncWorkers if setup.asynchronous else MultiSyncCollector
        threads = torch.get_num_threads()
        try:
            with processes.spawning():
                self.collector = kind(
                    [_no_env] * setup.workers,
                    create_env_kwargs=jobs,
                    collector_class=_WorkerCollector,
                    frames_per_batch=setup.workers,  # unused: each worker follows the plan
                    use_buffers=True,
                    cat_results=None if setup.asynchronous else 0,
                    num_threads=threads,
                )
        except RuntimeError as error:
            self._raise_cause(error)
        self._batches = self.collector.iterator()
        return lost

    def fetch(self) -> Delivery:
        updates, every = self.setup.clock.updates, self.setup.publish_every
        # Exploration settings travel with the weights, and change during warm-up too.
        if every == 1 or not self._published or updates // every > self._published // every:
            self._weights.publish(self.policy, updates)
            self._published = updates
        try:
            batch = next(self._batches)
        except (RuntimeError, ValueError, OSError) as error:
            self._raise_cause(error)
        senders = self._outboxes
        if self.setup.asynchronous:
            senders = [senders[self._first_envs.index(int(batch["collector", "traj_ids"][0, 0]))]]
        episodes = [episode for outbox in senders for episode in self._receive(outbox)]
        batch = batch.unlock_().clear_device_()
        return Delivery(batch, count_frames(batch), episodes, [batch])

    def is_ready(self) -> bool:
        waiting = any(not outbox.empty() for outbox in self._outboxes)
        return waiting or not all(process.is_alive() for process in self.collector.procs)

    def state_dict(self) -> Any:
        # Asking a busy asynchronous worker makes it drop its batch and wait for ever.
        saved = [] if self.setup.asynchronous else self.collector.map_fn("pickled_state")
        return _source_state([pickle.loads(each) for each in saved], self.setup)

    def close(self) -> None:
        if self.collector is not None:
            threads = torch.get_num_threads()
            self.collector.shutdown(timeout=3.0, raise_on_error=False)
            processes.end_processes(self.collector.procs, patience=0.0)
            torch.set_num_threads(threads)
            self.collector = None
        for outbox in self._outboxes:
            outbox.close()

    def _receive(self, outbox: Any) -> list[Any]:
        try:
            message = outbox.get(timeout=60)
        except queue.Empty:
            raise RunError("A worker delivered a rollout and then stopped answering.") from None
        if isinstance(message, Exception):
            raise message
        return message

    def _raise_cause(self, error: Exception) -> NoReturn:
        """torchrl says only that a process failed; the worker has said why."""
        for outbox in self._outboxes:
            while not outbox.empty():
                if isinstance(message := outbox.get(), Exception):
                    raise message from None
        raise RunError(
            f"A worker process died, as when it runs out of memory or a simulator crashes: {error}"
        ) from error


class _AsyncWorkers(MultiAsyncCollector):
    @property
    def _queue_len(self) -> int:
        return self.num_workers  # with torchrl's single slot, workers discard rollouts while the learner is busy


def _no_env() -> None:
    """torchrl wants a factory for each worker; ours make their environments from their placement."""


class _WorkerCollector(ArrayCollector):
    """An `ArrayCollector` as torchrl constructs and drives one inside a worker process."""

    _use_buffers = True

    def __init__(self, _env: Any, *, create_env_kwargs: dict[str, Any], worker_idx: int, **_ignored: Any) -> None:
        self._weights, self._outbox, self._index = create_env_kwargs["weights"], create_env_kwargs["outbox"], worker_idx
        try:
            policy, plan, placement, state = pickle.loads(create_env_kwargs["job"])
            processes.become_worker(placement.seed)
            super().__init__(policy.to(placement.device), plan, placement)
            if state is not None:
                self.load_state_dict(state)
                restore_globals(state["generators"])
        except Exception as error:
            self._fail(error)

    def iterator(self) -> Iterator[TensorDict]:
        shared = None
        while True:
            try:
                self.version = self._weights.copy_into(self.policy)
                batch = self.rollout()
            except Exception as error:
                self._fail(error)
            shared = batch.clone() if shared is None else shared.update_(batch)  # torchrl shares the first one's memory
            self._outbox.put(self.episodes)
            yield shared

    def pickled_state(self) -> bytes:
        """As bytes, since each tensor sent as such would hold a shared-memory file open."""
        return pickle.dumps({**self.state_dict(), "generators": global_state()})

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._outbox.cancel_join_thread()  # the parent will not read what is left
        super().shutdown()

    def _fail(self, error: Exception) -> NoReturn:
        self._outbox.put(processes.describe_failure(error, f"Worker {self._index}"))
        self._outbox.close()
        self._outbox.join_thread()
        os._exit(1)
