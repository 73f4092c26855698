"""Drawing training samples from stored steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.envs.spaces import MASK_KEY
from lightrl.errors import UsageError
from lightrl.replay.allocator import Allocator
from lightrl.replay.storage import Key, StepStore, arrays_of
from lightrl.replay.sum_tree import SumTree
from lightrl.runtime import machine

_OF_THE_STEP = (("action",), ("option",), (MASK_KEY,))
_OF_THE_REACHED = (("next", MASK_KEY),)
_SUMMED = (("next", "reward"), ("next", "novelty"))
_KEPT = {"observation", "feedback", "is_init", "state", "weight", *(key[0] for key in _OF_THE_STEP)}
_KEPT_OF_NEXT = {"observation", "feedback", "terminated", *(key[1] for key in (*_OF_THE_REACHED, *_SUMMED))}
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
        action_mask, next.action_mask, option, next.novelty: if the rollouts have them. Novelty is summed like reward.
    and for a recurrent policy:
        window: [B, L + n_step] policy inputs from the drawn step on, ending with the true last observation.
        next.index: [B, L], where in the window each next observation is.
        state: [B, _], the actor's at the window's start.
        burn_in: [B, burn_in] inputs before the window, the `state` before them, and whether all are still `held`.

    Args:
        priority_exponent: alpha of Schaul et al. (2016), or None for uniform sampling.
        depths: by key, the frames that each stacked leaf of the observation holds.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        plan: SamplePlan,
        priority_exponent: float | None,
        seed: int,
        depths: Mapping[Key, int] | None = None,
        allocator: Allocator | None = None,
    ) -> None:
        self.store = StepStore(capacity, num_envs, depths or {}, allocator or Allocator())
        self.plan, self.priority_exponent = plan, priority_exponent
        self.tree = None if priority_exponent is None else SumTree(capacity)
        self.top_priority = 1.0
        self.rng = np.random.default_rng(seed)
        self._saved_up_to: dict[int, np.ndarray] = {}  # by part, the steps that each environment had written
        self._reprioritized = np.zeros(capacity * (self.tree is not None), bool)  # since the last part

    def __len__(self) -> int:
        return int(self.store.sizes.sum())

    def add(self, rollout: TensorDict) -> None:
        arrays = arrays_of(rollout)
        steps = {k: v for k, v in arrays.items() if k[0] in _KEPT or (k[0] == "next" and k[1] in _KEPT_OF_NEXT)}
        slots = self.store.add(arrays["collector", "traj_ids"][:, 0], steps)
        if self.tree is not None:
            self.tree[slots.ravel()] = self.top_priority * steps["weight",].ravel()
            self._reprioritized[slots] = True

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
            self.tree[changed := slots.numpy(force=True)] = priorities
            self._reprioritized[changed] = True
            self.top_priority = max(self.top_priority, float(priorities.max()))

    def gather(self, first_slots: np.ndarray, importance: np.ndarray | None = None) -> TensorDict:
        """The samples that start at these [B] slots."""
        store, plan = self.store, self.plan
        envs, times = (first_slots // store.length)[:, None], store.times(first_slots)[:, None]
        offsets = np.arange(plan.sequence_length + plan.n_step - 1)
        ahead = store.slots(envs, times + offsets)
        ends = store.read(("is_init",), ahead) | (times + offsets >= store.written[envs])
        ends[:, 1:] |= store.read(("next", "terminated"), ahead[:, :-1])  # a lost life ends a sample within an episode
        ends[:, 0] = False
        real = ~np.logical_or.accumulate(ends, axis=1)
        final = real.sum(1, keepdims=True) - 1
        spanned = times + np.minimum(offsets, final)  # padding repeats the last real step
        slots = store.slots(envs, spanned)

        trained = offsets[: plan.sequence_length]
        reached = np.minimum(trained + plan.n_step - 1, final)
        own_slots, reached_slots = slots[:, : len(trained)], store.slots(envs, times + reached)
        goes_on = ~store.read(("next", "terminated"), reached_slots)
        weight = store.read(("weight",), own_slots) * real[:, : len(trained)]
        sample: dict[Key, Any] = {
            **{key: leaf.before(envs, spanned[:, : len(trained)]) for key, leaf in store.frames.items()},
            **{("next", *key): leaf.after(envs, times + reached) for key, leaf in store.frames.items()},
            **{key: store.read(key, own_slots) for key in _OF_THE_STEP if key in store.fields},
            **{key: store.read(key, reached_slots) for key in _OF_THE_REACHED if key in store.fields},
            **{key: self._discounted_sums(store.read(key, slots) * real) for key in _SUMMED if key in store.fields},
            ("weight",): weight if importance is None else weight * importance[:, None],
            ("next", "discount"): (plan.gamma ** np.maximum(reached - trained + 1, 1) * goes_on).astype(np.float32),
            ("slot",): first_slots,
        }
        if ("state",) in store.fields:
            sample |= {("next", "index"): reached + 1, **self._window(envs, spanned), **self._burn_in(envs, times)}
        return TensorDict({key: torch.as_tensor(values) for key, values in sample.items()}, [len(first_slots)])

    def _discounted_sums(self, rewards: np.ndarray) -> Any:
        plan = self.plan
        return sum(plan.gamma**step * rewards[:, step : step + plan.sequence_length] for step in range(plan.n_step))

    def _window(self, envs: np.ndarray, times: np.ndarray) -> dict[Key, Any]:
        read, slots = self.store.read, self.store.slots(envs, times)
        first = slots[:, :1]
        observations = {
            ("window", *key): torch.cat([leaf.before(envs, times[:, :1]), leaf.after(envs, times)], 1)
            for key, leaf in self.store.frames.items()
        }
        return {
            **observations,
            ("window", "feedback"): np.concatenate([read(("feedback",), first), read(("next", "feedback"), slots)], 1),
            ("window", "is_init"): np.concatenate([read(("is_init",), first), np.zeros(slots.shape, bool)], 1),
            ("state",): read(("state",), first[:, 0]),
        }

    def _burn_in(self, envs: np.ndarray, times: np.ndarray) -> dict[Key, Any]:
        store, steps = self.store, self.plan.burn_in
        if not steps:
            return {}
        earlier = times + np.arange(-steps, 0)
        slots = store.slots(envs, earlier)
        return {
            **{("burn_in", *key): leaf.before(envs, earlier) for key, leaf in store.frames.items()},
            **{("burn_in", name): store.read((name,), slots) for name in ("feedback", "is_init")},
            ("burn_in", "state"): store.read(("state",), slots[:, 0]),
            ("burn_in", "held"): times - steps >= (store.written - store.sizes)[envs],
        }

    def take_part(self, number: int, *, whole: bool) -> tuple[dict[str, Any], list[int]]:
        """What is new since the last part, and the numbers of the earlier parts that hold the rest."""
        store, oldest = self.store, self.store.written - self.store.sizes
        needed = {} if whole else {part: ends for part, ends in self._saved_up_to.items() if (ends > oldest).any()}
        since = np.maximum(needed[max(needed)], oldest) if needed else None
        # New steps are copied to be saved, which the whole is not.
        if (
            since is not None
            and int((store.written - since).sum()) * store.bytes_per_step() > machine.free_memory() / 2
        ):
            since, needed = None, {}
        part = self._save(since)
        self._saved_up_to, self._reprioritized[:] = needed | {number: store.written.copy()}, False
        return part, list(needed)

    def _save(self, since: np.ndarray | None) -> dict[str, Any]:
        part = {"store": self.store.save(since), "top": self.top_priority, "rng": self.rng.bit_generator.state}
        if self.tree is None:
            return part | {"priorities": None}
        if since is None:
            return part | {"priorities": torch.from_numpy(self.tree[self.store.held_slots()])}
        slots = np.flatnonzero(self._reprioritized)
        return part | {"priorities": torch.from_numpy(self.tree[slots]), "slots": torch.from_numpy(slots)}

    def load_parts(self, parts: dict[int, dict[str, Any]]) -> str | None:
        """Takes them by number, oldest first. Returns what could not be kept, as a sentence."""
        store, newest = self.store, parts[max(parts)]
        length, written = newest["store"]["length"], newest["store"]["written"]
        if abs(length * len(written) - store.length * len(store.written)) >= max(len(written), len(store.written)):
            raise UsageError("The stored replay does not fit: resume with the run's own buffer_size.")
        store.load([part["store"] for part in parts.values()])
        self.top_priority, self.rng.bit_generator.state = newest["top"], newest["rng"]
        is_as_saved = store.has_layout_of(newest["store"])
        has_priorities = all(part["priorities"] is not None for part in parts.values())
        if self.tree is not None and len(self):
            self.tree[store.held_slots()] = store.read(("weight",), store.held_slots())
            for part in parts.values() if is_as_saved and has_priorities else ():
                slots = part["slots"].numpy() if "slots" in part else store.held_slots(part["store"]["written"])
                if len(slots):
                    self.tree[slots] = part["priorities"].numpy()
        if not is_as_saved:
            held = sum(min(count, length) for count in written)
            return f"The number of environments has changed. Replay keeps {len(self):,} of its {held:,} frames."
        if has_priorities or self.tree is None:
            self._saved_up_to = {number: np.array(part["store"]["written"]) for number, part in parts.items()}
        return None

    def state_dict(self) -> dict[str, Any]:
        return self._save(None)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_parts({0: state})
        self._saved_up_to = {}
