"""From the slots that were drawn to training samples: sums over several steps, and sequences for a core."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.envs.history import library_of
from lightrl.fast.batches import batch_of
from lightrl.functional.sequences import STATE_PIECES
from lightrl.replay.storage import Key, Storage, as_key

OWN_KEYS = (("slot",), ("window",), ("burn_in",), ("next", "discount"), ("next", "index"))
_PIECES = (STATE_PIECES,)
LOST = ("next", "lost")  # true for a step that was cut off, where the simulator did not give what it led to


@dataclass(frozen=True)
class SamplePlan:
    """How a drawn step becomes a sample. An off-policy method keeps its own as `sample_plan`.

    Args:
        gamma: the discount.
        n_step: the steps from a sample's observation to its `next` one, unless the episode ends sooner.
        sequence_length: the steps in a sample.
        burn_in: the earlier steps that come with a sample for a core.
        summed_keys: those under `next` that are discounted and summed over the `n_step` steps.
        state_every: the steps for which a large state is kept once. A sample then starts at the last of those, or
            of its episode's start, and `burn_in` is rounded up to a multiple.
    """

    gamma: float
    n_step: int = 1
    sequence_length: int = 1
    burn_in: int = 0
    summed_keys: Sequence[str | Key] = ("reward", "novelty")
    state_every: int = 1


def gather(storage: Storage, plan: SamplePlan, first_slots: np.ndarray, importance: np.ndarray | None) -> TensorDict:
    """The samples that start at these [B] slots. `ReplayBuffer` lists their keys.

    The slots may be a tensor if all of the storage is tensors, as for a graph.
    """
    library = library_of(first_slots)
    read, drawn, is_spread = storage.read_field, first_slots, _PIECES in storage.fields
    if is_spread:
        first_slots, importance = _back_to_a_known_state(storage, plan.state_every, first_slots, importance)
    envs, times = (first_slots // storage.length)[:, None], storage.times(first_slots)[:, None]
    offsets, real, final = _extent(storage, envs, times, plan.sequence_length + plan.n_step - 1)
    trained = offsets[: plan.sequence_length]
    if len(offsets) == 1:
        spanned, reached = times, final
        slots = own_slots = reached_slots = first_slots[:, None]
    else:
        spanned = times + library.minimum(offsets, final)  # padding repeats the last real step
        slots, reached = storage.slots(envs, spanned), library.minimum(trained + plan.n_step - 1, final)
        own_slots, reached_slots = slots[:, : len(trained)], storage.slots(envs, times + reached)
    sample: dict[Key, Any] = {}
    for key, leaf in storage.frames.items():
        sample[key] = leaf.before(envs, spanned[:, : len(trained)])
        sample["next", *key] = leaf.after(envs, times + reached)
    summed = [("next", *as_key(key)) for key in plan.summed_keys]
    is_recurrent = (is_spread or ("state",) in storage.fields) and ("feedback",) in storage.fields
    for key in storage.fields:
        if key in summed and len(offsets) > 1:
            sample[key] = _discounted_sums(read(key, slots), real, plan)
        elif not (is_recurrent and key in (("state",), _PIECES)):
            sample[key] = read(key, reached_slots if key[0] == "next" else own_slots)

    weight, goes_on = sample["weight",] * real[:, : len(trained)], ~sample["next", "terminated"]
    sample["weight",] = weight if importance is None else weight * importance[:, None]
    powers = library.asarray([plan.gamma ** (steps + 1) for steps in range(plan.n_step)], dtype=library.float32)
    sample["next", "discount"] = powers[library.clip(reached - trained, 0, None)] * goes_on
    sample["slot",] = drawn
    if is_recurrent:
        sample |= {("next", "index"): reached + 1, **_window(storage, envs, spanned)}
        every = plan.state_every if is_spread else 1
        sample["state",] = _state_at(storage, envs, times, every)
        if plan.burn_in:
            sample |= _burn_in(storage, envs, times, math.ceil(plan.burn_in / every) * every, every)
    return batch_of(nested(sample), (len(first_slots),))


def _back_to_a_known_state(
    storage: Storage, every: int, slots: np.ndarray, importance: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The slots at which to start. A sample has no weight if its state has been overwritten."""
    library = library_of(slots)
    envs, times, back = slots[:, None] // storage.length, storage.times(slots)[:, None], library.arange(every)
    is_known = storage.read_field(("is_init",), storage.slots(envs, times - back)) | ((times - back) % every == 0)
    starts = times - (1 * is_known).argmax(1)[:, None]
    is_held = (starts >= (storage.written - storage.sizes)[envs])[:, 0]
    weights = library.asarray(is_held, dtype=library.float32) * (1 if importance is None else importance)
    return library.where(is_held, storage.slots(envs, starts)[:, 0], slots), weights


def _state_at(storage: Storage, envs: np.ndarray, times: np.ndarray, every: int) -> np.ndarray | torch.Tensor:
    """A spread state may end in padding. At the start of an episode it is of no account."""
    if _PIECES not in storage.fields:
        return storage.read_field(("state",), storage.slots(envs, times)[:, 0])
    slots = storage.slots(envs, times - times % every + library_of(times).arange(every))
    return storage.read_field(_PIECES, slots).reshape(len(envs), -1)


def _extent(storage: Storage, envs: np.ndarray, times: np.ndarray, steps: int) -> tuple[np.ndarray, ...]:
    """The [steps] offsets from a first step, [B, steps] booleans for those within its episode, and the [B, 1] last."""
    library = library_of(times)
    offsets = library.arange(steps)
    if steps == 1:
        return offsets, library.ones(times.shape, dtype=bool), library.zeros_like(times)
    ahead = storage.slots(envs, times + offsets)
    ends = storage.read_field(("is_init",), ahead) | (times + offsets >= storage.written[envs])
    ends[:, 1:] |= storage.read_field(("next", "terminated"), ahead[:, :-1])  # a lost life, within an episode
    if LOST in storage.fields:
        ends |= storage.read_field(LOST, ahead)
    ends[:, 0] = False
    real = ends.cumsum(1) == 0
    return offsets, real, real.sum(1, keepdims=True) - 1


def nested(leaves: Mapping[Key, object]) -> dict[str, object]:
    tree: dict[str, Any] = {}
    for key, leaf in leaves.items():
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = leaf
    return tree


def _discounted_sums(values: np.ndarray | torch.Tensor, real: np.ndarray, plan: SamplePlan) -> np.ndarray:
    values = values.numpy(force=True) if isinstance(values, torch.Tensor) and isinstance(real, np.ndarray) else values
    values = values * real.reshape(*real.shape, *[1] * (values.ndim - 2))
    total = sum(plan.gamma**step * values[:, step : step + plan.sequence_length] for step in range(plan.n_step))
    return library_of(real).asarray(total, dtype=library_of(real).float32)


def _window(storage: Storage, envs: np.ndarray, times: np.ndarray) -> dict[Key, object]:
    read, slots = storage.read_field, storage.slots(envs, times)
    first = slots[:, :1]
    window: dict[Key, object] = {}
    for key, leaf in storage.frames.items():
        window["window", *key] = torch.cat([leaf.before(envs, times[:, :1]), leaf.after(envs, times)], 1)
    feedback = read(("feedback",), first), read(("next", "feedback"), slots)
    window["window", "feedback"] = torch.cat([torch.as_tensor(each) for each in feedback], 1)
    library = library_of(slots)
    window["window", "is_init"] = library.concatenate([read(("is_init",), first), library.zeros_like(slots) > 0], 1)
    return window


def _burn_in(storage: Storage, envs: np.ndarray, times: np.ndarray, steps: int, every: int) -> dict[Key, object]:
    earlier = times + library_of(times).arange(-steps, 0)
    slots = storage.slots(envs, earlier)
    return {
        **{("burn_in", *key): leaf.before(envs, earlier) for key, leaf in storage.frames.items()},
        **{("burn_in", name): storage.read_field((name,), slots) for name in ("feedback", "is_init")},
        ("burn_in", "state"): _state_at(storage, envs, times - steps, every),
        ("burn_in", "held"): times - steps >= (storage.written - storage.sizes)[envs],
    }
