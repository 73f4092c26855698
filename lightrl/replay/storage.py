"""The storage under replay: a ring of steps for each environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.aliases import StateDict
from lightrl.errors import UsageError
from lightrl.functional.sequences import STATE_PIECES
from lightrl.replay.allocator import Allocator
from lightrl.replay.frames import Frames, rows_of

Key = tuple[str, ...]


class Storage:
    """Keeps the newest steps of each environment, with every key. A step lies in a slot, from 0 to `capacity`.

    A step's time is the count of its environment's steps before it.

    Args:
        capacity: the steps that it holds, shared equally among the environments.
        num_envs: how many add to it.
        depths: by key, the frames that each stacked leaf of the observation holds. Each frame is stored once.
        allocator: where it keeps them; in memory by default. One number a step stays on the CPU, for samplers to read.
    """

    def __init__(
        self, capacity: int, num_envs: int, depths: Mapping[Key, int] | None = None, allocator: Allocator | None = None
    ) -> None:
        self.capacity, self.num_envs, self.length = capacity, num_envs, capacity // num_envs
        self.depths, self.allocator = depths or {}, allocator or Allocator()
        self.written = np.zeros(num_envs, np.int64)  # by each environment, in all
        self.frames: dict[Key, Frames] = {}  # the leaves of the observation, whose next observations they also give
        self.fields: dict[Key, Any] = {}  # everything else, by slot

    def __len__(self) -> int:
        return int(self.sizes.sum())

    @property
    def sizes(self) -> np.ndarray:
        return self.written.clip(max=self.length)

    def slots(self, envs: np.ndarray, times: np.ndarray) -> np.ndarray:
        return envs * self.length + times % self.length

    def times(self, slots: np.ndarray) -> np.ndarray:
        """Of the steps that these slots hold now."""
        newest = self.written[slots // self.length] - 1
        return newest - (newest - slots % self.length) % self.length

    def ages(self, slots: np.ndarray) -> np.ndarray:
        """How many steps their environments have taken since; 0 for the newest."""
        return self.written[slots // self.length] - 1 - self.times(slots)

    def holds(self, slots: np.ndarray) -> np.ndarray:
        envs = slots // self.length
        return (envs >= 0) & (envs < self.num_envs) & (slots % self.length < self.sizes.take(envs, mode="clip"))

    def episode_span(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each slot, how many of the steps that are held of its episode come before it, and how many after."""
        spacing = self.written.max() + 1  # puts the times of all environments on one line
        origins, firsts = np.arange(self.num_envs) * spacing, np.flatnonzero(self.fields["is_init",])
        starts = firsts // self.length * spacing + self.times(firsts)
        edges = np.sort(np.concatenate([starts, origins + self.written - self.sizes, origins + self.written]))
        places = slots // self.length * spacing + self.times(slots)
        following = edges.searchsorted(places, side="right")
        return places - edges[following - 1], edges[following] - 1 - places

    def later(self, slots: np.ndarray, steps: int | np.ndarray) -> np.ndarray:
        """The slots of the same environments so many steps on, or back if negative."""
        return self.slots(slots // self.length, self.times(slots) + steps)

    def held_slots(self, written: Sequence[int] | None = None) -> np.ndarray:
        """Those that hold a step now, or did when the environments had written so many."""
        sizes = self.sizes if written is None else np.minimum(written, self.length)
        return np.concatenate([env * self.length + np.arange(size) for env, size in enumerate(sizes)])

    def add(self, envs: np.ndarray, steps: dict[Key, np.ndarray]) -> np.ndarray:
        """Takes [B] distinct environments and their [B, T, ...] steps, T at most `length`. Returns the slots."""
        count = next(iter(steps.values())).shape[1]
        times = self.written[envs, None] + np.arange(count)
        slots = self.slots(envs[:, None], times)
        for key, values in steps.items():
            if key[0] == "observation":
                frames = self._frames(key, tuple(values.shape[2:]), _dtype_of(values))
                frames.add(envs[:, None], times, values, steps[("next", *key)], steps["is_init",])
            elif key[:2] != ("next", "observation"):
                self._write(key, slots, values)
        for key in self.fields.keys() - steps.keys():
            self.fields[key][slots] = 0
        self.written[envs] += count
        return slots

    def read(self, key: str | Key, slots: np.ndarray) -> np.ndarray:
        """What the rollouts had under a key such as `"action"` or `("next", "reward")`, in these slots."""
        key, slots = as_key(key), np.asarray(slots)
        if key in self.fields:
            values = self.read_field(key, slots)
        elif (leaf := self.frames.get(key[1:] if key[0] == "next" else key)) is not None:
            values = (leaf.after if key[0] == "next" else leaf.before)(slots // self.length, self.times(slots))
        else:
            held = ", ".join(".".join(each) for each in (*self.frames, *self.fields))
            raise UsageError(f"Replay holds no {'.'.join(key)}. It has {held}.")
        return values.numpy(force=True) if isinstance(values, torch.Tensor) else values

    def read_field(self, key: Key, slots: np.ndarray) -> Any:
        """An array, or a tensor if it is kept on a GPU."""
        field = self.fields[key]
        if isinstance(field, np.ndarray):
            return field.take(slots, axis=0)
        return rows_of(field, torch.as_tensor(slots, device=field.device))

    def save(self, since: np.ndarray | None) -> StateDict:
        """The steps from each environment's time `since` on, or all."""
        slots = self.held_slots() if since is None else self.slots(*_steps_between(since, self.written))
        frames = []
        for key, leaf in self.frames.items():
            if since is None:
                saved = leaf.save_all(int(self.written.max()))
            else:
                saved = leaf.save(*_steps_between(_with_stack(since, self.written, leaf.depth), self.written))
            frames.append([list(key), list(leaf.shape), saved])
        return {
            "length": self.length,
            "since": None if since is None else since.tolist(),
            "written": self.written.tolist(),
            "fields": [[list(key), torch.from_numpy(self.read(key, slots))] for key in self.fields],
            "frames": frames,
        }

    def load(self, parts: Sequence[StateDict]) -> None:
        """From what `save` gave, oldest first. With another number of environments, each keeps its newest that fit."""
        length, written = parts[-1]["length"], np.array(parts[-1]["written"], np.int64)
        kept = np.minimum(written, min(length, self.length)) * (np.arange(len(written)) < self.num_envs)
        oldest = written - kept
        is_spread = any(key == [STATE_PIECES] for key, _ in parts[-1]["fields"])
        if is_spread and not self.has_layout_of(parts[-1]):
            raise UsageError("With this core the stored replay does not fit: resume with the run's own num_envs.")
        shift = np.zeros_like(written) if self.has_layout_of(parts[-1]) else oldest
        self.written[: len(written)] = (written - shift)[: self.num_envs]

        def still_held(envs: np.ndarray, times: np.ndarray, back: int = 0) -> np.ndarray:
            return np.flatnonzero((kept[envs] > 0) & (times >= oldest[envs] - back))

        for part in parts:
            ends, is_whole = np.array(part["written"], np.int64), part.get("since") is None
            since = np.maximum(ends - length, 0) if is_whole else np.array(part["since"], np.int64)
            envs, times = _steps_between(since, ends)
            some = still_held(envs, times)
            places = ((ends - since).cumsum() - (ends - since))[envs[some]] + times[some] % length if is_whole else some
            slots = self.slots(envs[some], (times - shift[envs])[some])
            for key, tensor in part["fields"]:
                self._write(tuple(key), slots, tensor.numpy()[places])
            for key, shape, saved in part["frames"]:
                leaf = self._frames(tuple(key), tuple(shape), saved["ring"].numpy().dtype)
                envs, times = _steps_between(_with_stack(since, ends, leaf.depth), ends)
                some = still_held(envs, times, leaf.depth)
                cells = (times[some] + leaf.depth) % (length + leaf.depth) * len(ends) + envs[some]
                leaf.load(saved, cells if is_whole else some, envs[some], (times - shift[envs])[some])
        if len(self) and any(["next", "done"] not in [key for key, _ in part["fields"]] for part in parts):
            self._mark_episode_ends()

    def _mark_episode_ends(self) -> None:
        """Format 1 kept only where episodes start, and which steps terminate."""
        slots = self.held_slots()
        terminated = self.read(("next", "terminated"), slots)
        done = terminated | (self.read("is_init", self.later(slots, 1)) & (self.ages(slots) > 0))
        self._write(("next", "done"), slots, done)
        self._write(("next", "truncated"), slots, done & ~terminated)

    def has_layout_of(self, part: StateDict) -> bool:
        return (part["length"], len(part["written"])) == (self.length, self.num_envs)

    def bytes_per_step(self) -> int:
        stores = [*self.fields.values(), *(leaf.ring for leaf in self.frames.values())]
        return sum(each[0].nbytes for each in stores)

    def _frames(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> Frames:
        if key not in self.frames:
            self.frames[key] = Frames(self.length, self.num_envs, self.depths.get(key, 1), shape, dtype, self.allocator)
        return self.frames[key]

    def _write(self, key: Key, slots: np.ndarray, values: np.ndarray) -> None:
        shape, field = tuple(values.shape[slots.ndim :]), self.fields.get(key)
        if field is None:
            allocate = self.allocator.tensor if shape and self.allocator.device.type != "cpu" else self.allocator.array
            field = self.fields[key] = allocate((self.num_envs * self.length, *shape), _dtype_of(values))
        if field.shape[1:] != shape:
            raise UsageError(f"Replay holds {'.'.join(key)} as {tuple(field.shape[1:])} a step, and was given {shape}.")
        if not isinstance(field, np.ndarray):
            field[torch.as_tensor(slots, device=field.device)] = torch.as_tensor(values).to(field)
        elif values.dtype == field.dtype or np.can_cast(values.dtype, field.dtype, "same_kind"):
            field[slots] = values
        else:
            raise UsageError(f"Replay holds {'.'.join(key)} as {field.dtype}, and was given {values.dtype}.")


def _dtype_of(values: np.ndarray | torch.Tensor) -> np.dtype:
    return values.dtype if isinstance(values, np.ndarray) else torch.empty(0, dtype=values.dtype).numpy().dtype


def _steps_between(since: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The environments and the times of the steps from each environment's `since` up to its end."""
    return np.repeat(np.arange(len(ends)), ends - since), np.concatenate(list(map(np.arange, since, ends)))


def _with_stack(since: np.ndarray, ends: np.ndarray, depth: int) -> np.ndarray:
    """A step's observation is made of the frames that earlier steps led to."""
    return np.where(ends > since, since - depth, since)


def as_key(key: str | Sequence[str]) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def arrays_of(batch: TensorDict, path: Key = (), *, home: torch.device | None = None) -> dict[Key, Any]:
    """From any device, but for what a storage keeps on its device `home`. NumPy's lack of bfloat16 makes it float32."""
    arrays: dict[Key, Any] = {}
    for name, leaf in batch.items():
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.float() if leaf.dtype is torch.bfloat16 else leaf
            if not leaf.is_cpu and leaf.device == home and (leaf.ndim > 2 or "observation" in (*path, name)[:2]):
                arrays[*path, name] = leaf.detach()
            else:
                arrays[*path, name] = leaf.numpy(force=leaf.requires_grad or not leaf.is_cpu)
        elif isinstance(leaf, TensorDict):
            arrays |= arrays_of(leaf, (*path, name), home=home)
        else:
            raise UsageError(f"Replay keeps tensors, and {'.'.join((*path, name))} is not one.")
    return arrays
