"""Drawing training samples from stored steps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.errors import UsageError
from lightrl.replay.store import Key, StepStore, arrays_of
from lightrl.replay.sum_tree import SumTree

_PERCEIVED = ("observation", "feedback")
_KEPT = {*_PERCEIVED, "is_init", "state", "action", "weight"}
_KEPT_OF_NEXT = {*_PERCEIVED, "reward", "terminated"}
_PRIORITY_FLOOR = 1e-6


@dataclass(frozen=True)
class SamplePlan:
    gamma: float
    n_step: int = 1
    sequence_length: int = 1
    burn_in: int = 0


class Replay:
    """A sample is L = `sequence_length` steps from a drawn one, padded with weight 0 past its episode's end.

    Its keys, for B samples:
        observation, action, weight: [B, L, ...].
        next.reward, next.discount, next.observation: [B, L, ...], over `n_step` steps or as many as the episode has.
        slot: [B], for `prioritize`.
    and for a recurrent policy:
        window: [B, L + n_step] percepts from the drawn step on, ending with the true last observation.
        next.index: [B, L], where in the window each next observation is.
        state: [B, _], the actor's at the window's start.
        burn_in: [B, burn_in] percepts before the window, the `state` before them, and whether all are still `held`.

    Args:
        priority_exponent: alpha of Schaul et al. (2016), or None for uniform sampling.
    """

    def __init__(
        self, capacity: int, num_envs: int, plan: SamplePlan, priority_exponent: float | None, seed: int
    ) -> None:
        self.store, self.plan, self.priority_exponent = StepStore(capacity, num_envs), plan, priority_exponent
        self.tree = None if priority_exponent is None else SumTree(capacity)
        self.top_priority = 1.0
        self.rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        return int(self.store.sizes.sum())

    def add(self, rollout: TensorDict) -> None:
        arrays = arrays_of(rollout)
        steps = {k: v for k, v in arrays.items() if k[0] in _KEPT or (k[0] == "next" and k[1] in _KEPT_OF_NEXT)}
        slots = self.store.add(arrays["collector", "traj_ids"][:, 0], steps)
        if self.tree is not None:
            self.tree[slots.ravel()] = self.top_priority * steps["weight",].ravel()

    def sample(self, count: int, importance_exponent: float = 1.0) -> TensorDict:
        if self.tree is None:
            sizes = self.store.sizes
            ends = sizes.cumsum()
            drawn = self.rng.integers(ends[-1], size=count)
            envs = ends.searchsorted(drawn, side="right")
            return self.gather(envs * self.store.length + drawn - (ends - sizes)[envs])
        slots = self.tree.find((np.arange(count) + self.rng.random(count)) * (self.tree.total / count))
        priorities = self.tree[slots]
        return self.gather(slots, ((priorities.min() / priorities) ** importance_exponent).astype(np.float32))

    def prioritize(self, slots: torch.Tensor, errors: torch.Tensor) -> None:
        """Takes the [B] slots of a sample and their [B] absolute errors."""
        if self.tree is not None:
            priorities = (errors.numpy(force=True).astype(float) + _PRIORITY_FLOOR) ** self.priority_exponent
            self.tree[slots.numpy(force=True)] = priorities
            self.top_priority = max(self.top_priority, float(priorities.max()))

    def gather(self, first_slots: np.ndarray, importance: np.ndarray | None = None) -> TensorDict:
        """The samples that start at these [B] slots."""
        store, plan = self.store, self.plan
        envs, times = (first_slots // store.length)[:, None], store.times(first_slots)[:, None]
        offsets = np.arange(plan.sequence_length + plan.n_step - 1)
        ends = store.read(("is_init",), store.slots(envs, times + offsets)) | (times + offsets >= store.written[envs])
        ends[:, 0] = False
        real = ~np.logical_or.accumulate(ends, axis=1)
        final = real.sum(1, keepdims=True) - 1
        slots = store.slots(envs, times + np.minimum(offsets, final))  # padding repeats the last real step

        trained = offsets[: plan.sequence_length]
        reached = np.minimum(trained + plan.n_step - 1, final)
        own_slots, reached_slots = slots[:, : len(trained)], store.slots(envs, times + reached)
        rewards = store.read(("next", "reward"), slots) * real
        reward = sum(plan.gamma**ahead * rewards[:, ahead : ahead + len(trained)] for ahead in range(plan.n_step))
        discount = plan.gamma ** np.maximum(reached - trained + 1, 1) * ~store.read(
            ("next", "terminated"), reached_slots
        )
        weight = store.read(("weight",), own_slots) * real[:, : len(trained)]
        sample: dict[Key, Any] = {
            **self._read_all(("observation",), own_slots),
            **self._read_all(("next", "observation"), reached_slots),
            ("action",): store.read(("action",), own_slots),
            ("weight",): weight if importance is None else weight * importance[:, None],
            ("next", "reward"): reward,
            ("next", "discount"): discount.astype(np.float32),
            ("slot",): first_slots,
        }
        if ("state",) in store.fields:
            sample |= {("next", "index"): reached + 1, **self._window(slots), **self._burn_in(envs, times)}
        return TensorDict({key: torch.from_numpy(values) for key, values in sample.items()}, [len(first_slots)])

    def _window(self, slots: np.ndarray) -> dict[Key, np.ndarray]:
        read, first = self.store.read, slots[:, :1]
        window = {
            ("window", *key): np.concatenate([read(key, first), read(("next", *key), slots)], axis=1)
            for key in self.store.fields
            if key[0] in _PERCEIVED
        }
        window["window", "is_init"] = np.concatenate([read(("is_init",), first), np.zeros(slots.shape, bool)], axis=1)
        return window | {("state",): read(("state",), first[:, 0])}

    def _burn_in(self, envs: np.ndarray, times: np.ndarray) -> dict[Key, np.ndarray]:
        store, steps = self.store, self.plan.burn_in
        if not steps:
            return {}
        slots = store.slots(envs, times + np.arange(-steps, 0))
        return {
            **{("burn_in", *k): store.read(k, slots) for k in store.fields if k[0] in (*_PERCEIVED, "is_init")},
            ("burn_in", "state"): store.read(("state",), slots[:, 0]),
            ("burn_in", "held"): times - steps >= (store.written - store.sizes)[envs],
        }

    def _read_all(self, prefix: Key, slots: np.ndarray) -> dict[Key, np.ndarray]:
        return {key: self.store.read(key, slots) for key in self.store.fields if key[: len(prefix)] == prefix}

    def state_dict(self) -> dict[str, Any]:
        priorities = None if self.tree is None else torch.from_numpy(self.tree[self.store.held_slots()])
        rng = self.rng.bit_generator.state
        return {"store": self.store.state_dict(), "priorities": priorities, "top": self.top_priority, "rng": rng}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["store"]["length"], len(state["store"]["written"])) != (self.store.length, len(self.store.written)):
            raise UsageError("The stored replay does not fit: resume with the run's own buffer_size and num_envs.")
        self.store.load_state_dict(state["store"])
        self.top_priority, self.rng.bit_generator.state = state["top"], state["rng"]
        if self.tree is not None and len(self):
            slots = self.store.held_slots()
            stored = state["priorities"]
            self.tree[slots] = self.store.read(("weight",), slots) if stored is None else stored.numpy()
