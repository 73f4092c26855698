"""The replay buffer of the off-policy methods: a storage, a sampler, and what turns stored steps into samples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.aliases import StateDict
from lightrl.errors import UsageError
from lightrl.fast import switch
from lightrl.replay.samplers import PrioritizedSampler, Sampler, UniformSampler
from lightrl.replay.samples import LOST, OWN_KEYS, SamplePlan, gather
from lightrl.replay.storage import Key, Storage, arrays_of
from lightrl.runtime import machine


class ReplayBuffer:
    """A sample is L = `sequence_length` steps from a drawn one, padded with weight 0 past its episode's end.

    B samples have every key of the rollouts as [B, L, ...]. Those under `next` are from `n_step` steps on, or from
    the episode's last step; `reward` and the plan's other `summed_keys` are discounted sums over those steps. They
    also have `next.discount`, by which to bootstrap, and the [B] `slot` of each first step.

    With a core, `state` is the actor's at the first step alone, and `next.state` is not kept. `window` then has
    the [B, L + n_step] policy inputs from the first step on, and `next.index` where in it each next observation is.
    `burn_in` has the inputs before the window, the `state` before those, and whether all are still `held`.

    Args:
        storage: where steps are kept.
        sampler: which of them are drawn.
        plan: how a drawn step becomes a sample.
        transforms: functions from a batch of samples and the storage to the batch that is learned from, in order.
    """

    drops_padding = False  # for a team, whose rows end in steps of no weight where an agent did not act

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler,
        plan: SamplePlan,
        transforms: Sequence[Callable[[TensorDict, Storage], TensorDict]] = (),
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise UsageError(f"sampler must be an instance of a subclass of lightrl.replay.Sampler, got {sampler!r}.")
        self.storage, self.plan, self.transforms = storage, plan, list(transforms)
        self.rng = np.random.default_rng(0)
        self.sampler = sampler
        self._saved_up_to: dict[int, np.ndarray] = {}  # by part, the steps that each environment had written

    @property
    def sampler(self) -> Sampler:
        return self._sampler

    @sampler.setter
    def sampler(self, sampler: Sampler) -> None:
        self._sampler, self._saved_up_to = sampler, {}
        sampler.attach(self.storage, self.rng)
        if len(self):
            sampler.on_add(self.storage.held_slots())

    def seed(self, seed: int) -> None:
        self.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state

    def __len__(self) -> int:
        return len(self.storage)

    @property
    def draws_are_independent(self) -> bool:
        """Whether the samples of several updates can be drawn at once, to share the cost."""
        return type(self.sampler) is UniformSampler and not self.transforms and switch.is_on()

    def add(self, rollout: TensorDict) -> None:
        steps = arrays_of(rollout, home=self.storage.allocator.device)
        if (is_lost := steps.get(LOST)) is not None:
            steps["weight",] = steps["weight",] * ~is_lost
        if ("feedback",) in steps:  # the next step's own, which would double what a core costs
            steps.pop(("next", "state"), None)
        for key in steps.keys() - self.storage.fields.keys():
            if key[:1] in OWN_KEYS or key[:2] in OWN_KEYS:
                raise UsageError(f"Replay's samples have a {'.'.join(key)} of their own. Give yours another name.")
        if not self.drops_padding:
            return self._store(steps)
        lengths = np.count_nonzero(steps["weight",], axis=1)
        for length in set(lengths.tolist()) - {0}:
            rows = np.flatnonzero(lengths == length)
            self._store({key: values[rows, :length] for key, values in steps.items()})

    def _store(self, steps: dict[Key, Any]) -> None:
        self.sampler.on_add(self.storage.add(steps["collector", "traj_ids"][:, 0], steps).ravel())

    def sample(self, count: int, importance_exponent: float = 1.0) -> TensorDict:
        slots = self.sampler.draw(count)
        if type(self.sampler) not in (UniformSampler, PrioritizedSampler):
            slots = self._checked(np.asarray(slots), count)
        weights = self.sampler.weights(slots, importance_exponent)
        sample = self.gather(slots, None if weights is None else np.asarray(weights, np.float32))
        for transform in self.transforms:
            sample = transform(sample, self.storage)
            if not isinstance(sample, TensorDict):
                raise UsageError(f"A replay transform must return the batch, and gave a {type(sample).__name__}.")
        return sample

    def _checked(self, slots: np.ndarray, count: int) -> np.ndarray:
        draw = f"{type(self.sampler).__name__}.draw"
        if slots.shape != (count,) or slots.dtype.kind not in "iu":
            raise UsageError(f"{draw} must return {count} integers, and gave {slots.dtype} of shape {slots.shape}.")
        slots = slots.astype(np.int64)
        held = self.storage.holds(slots)
        if not held.all():
            raise UsageError(f"{draw} gave the slot {slots[~held][0]}, which is not among storage.held_slots().")
        return slots

    def gather(self, first_slots: np.ndarray, importance: np.ndarray | None = None) -> TensorDict:
        """The samples that start at these [B] slots, before any transform."""
        return gather(self.storage, self.plan, first_slots, importance)

    def prioritize(self, slots: torch.Tensor, errors: torch.Tensor) -> None:
        """Takes the [B] slots of a sample and their [B] absolute errors."""
        found, places = errors.numpy(force=True).astype(float), slots.numpy(force=True)
        if np.isfinite(found).all():  # otherwise the run is about to end, and will say why
            self.sampler.on_errors(places[places >= 0], found[places >= 0])  # the others are demonstrations

    def take_part(self, number: int, *, whole: bool) -> tuple[StateDict, list[int]]:
        """What is new since the last part, and the numbers of the earlier parts that hold the rest."""
        storage, oldest = self.storage, self.storage.written - self.storage.sizes
        needed = {} if whole else {part: ends for part, ends in self._saved_up_to.items() if (ends > oldest).any()}
        since = np.maximum(needed[max(needed)], oldest) if needed else None
        new_bytes = 0 if since is None else int((storage.written - since).sum()) * storage.bytes_per_step()
        if new_bytes and new_bytes > machine.free_memory() / 2:  # new steps are copied to be saved, but not the whole
            since, needed = None, {}
        self._saved_up_to = needed | {number: storage.written.copy()}
        part = {"store": storage.save(since), "rng": self.rng.bit_generator.state}
        return part | self.sampler.save(whole=since is None), list(needed)

    def load_parts(self, parts: dict[int, StateDict]) -> str | None:
        """Takes them by number, oldest first. Returns what could not be kept, as a sentence."""
        storage, newest = self.storage, parts[max(parts)]
        length, written = newest["store"]["length"], newest["store"]["written"]
        if abs(length * len(written) - storage.length * storage.num_envs) >= max(len(written), storage.num_envs):
            raise UsageError("The stored replay does not fit: resume with the run's own buffer_size.")
        storage.load([part["store"] for part in parts.values()])
        self.rng.bit_generator.state = newest["rng"]
        is_as_saved = storage.has_layout_of(newest["store"])
        if is_as_saved and self.sampler.load(list(parts.values())):
            self._saved_up_to = {number: np.array(part["store"]["written"]) for number, part in parts.items()}
        elif len(self):
            self.sampler.on_add(storage.held_slots())
        if is_as_saved:
            return None
        held = sum(min(count, length) for count in written)
        return f"The number of environments has changed. Replay keeps {len(self):,} of its {held:,} frames."
