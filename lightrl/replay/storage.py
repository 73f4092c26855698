"""The storage under replay: a ring of steps for each environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.replay.allocator import Allocator
from lightrl.replay.frames import Frames

Key = tuple[str, ...]


class StepStore:
    """A step is addressed by its environment and its time: the count of that environment's steps before it.

    Attributes:
        written: [num_envs], how many steps each environment has added in all.
        frames: the leaves of the observation, whose next observations they also give.
        fields: everything else, by slot.
    """

    def __init__(self, capacity: int, num_envs: int, depths: Mapping[Key, int], allocator: Allocator) -> None:
        """`depths` is how many frames each leaf stacks, where that is more than one."""
        self.length, self.depths, self.allocator = capacity // num_envs, depths, allocator
        self.frames: dict[Key, Frames] = {}
        self.written = np.zeros(num_envs, np.int64)
        self.fields: dict[Key, np.ndarray] = {}

    @property
    def sizes(self) -> np.ndarray:
        return np.minimum(self.written, self.length)

    def slots(self, envs: np.ndarray, times: np.ndarray) -> np.ndarray:
        return envs * self.length + times % self.length

    def times(self, slots: np.ndarray) -> np.ndarray:
        """Of the steps that these slots hold now."""
        newest = self.written[slots // self.length] - 1
        return newest - (newest - slots % self.length) % self.length

    def held_slots(self, written: Sequence[int] | None = None) -> np.ndarray:
        """Now, or when the environments had written so many steps."""
        sizes = self.sizes if written is None else np.minimum(written, self.length)
        return np.concatenate([env * self.length + np.arange(size) for env, size in enumerate(sizes)])

    def add(self, envs: np.ndarray, steps: dict[Key, np.ndarray]) -> np.ndarray:
        """Takes [B] distinct environments and their [B, T, ...] steps, T at most `length`. Returns the slots."""
        count = next(iter(steps.values())).shape[1]
        times = self.written[envs, None] + np.arange(count)
        slots = self.slots(envs[:, None], times)
        for key, values in steps.items():
            if key[0] == "observation":
                frames = self._frames(key, values.shape[2:], values.dtype)
                frames.add(envs[:, None], times, values, steps[("next", *key)], steps["is_init",])
            elif key[:2] != ("next", "observation"):
                self._field(key, values.shape[2:], values.dtype)[slots] = values
        self.written[envs] += count
        return slots

    def read(self, key: Key, slots: np.ndarray) -> np.ndarray:
        return self.fields[key].take(slots, axis=0)

    def save(self, since: np.ndarray | None) -> dict[str, Any]:
        """The steps from each environment's time `since` on, or all."""
        slots = self.held_slots() if since is None else self.slots(*_steps_between(since, self.written))
        frames = [
            [
                list(key),
                list(leaf.shape),
                leaf.save_all()
                if since is None
                else leaf.save(*_steps_between(_with_stack(since, self.written, leaf.depth), self.written)),
            ]
            for key, leaf in self.frames.items()
        ]
        return {
            "length": self.length,
            "since": None if since is None else since.tolist(),
            "written": self.written.tolist(),
            "fields": [[list(key), torch.from_numpy(self.read(key, slots))] for key in self.fields],
            "frames": frames,
        }

    def load(self, parts: Sequence[dict[str, Any]]) -> None:
        """From what `save` gave, oldest first. With another number of environments, each keeps its newest that fit."""
        length, written = parts[-1]["length"], np.array(parts[-1]["written"], np.int64)
        kept = np.minimum(written, min(length, self.length)) * (np.arange(len(written)) < len(self.written))
        oldest = written - kept
        shift = np.zeros_like(written) if self.has_layout_of(parts[-1]) else oldest
        self.written[: len(written)] = (written - shift)[: len(self.written)]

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
                values = tensor.numpy()
                self._field(tuple(key), values.shape[1:], values.dtype)[slots] = values[places]
            for key, shape, saved in part["frames"]:
                leaf = self._frames(tuple(key), tuple(shape), saved["ring"].numpy().dtype)
                envs, times = _steps_between(_with_stack(since, ends, leaf.depth), ends)
                some = still_held(envs, times, leaf.depth)
                places = (
                    (times[some] + leaf.depth) % (length + leaf.depth) * len(ends) + envs[some] if is_whole else some
                )
                leaf.load(saved, places, envs[some], (times - shift[envs])[some])

    def has_layout_of(self, part: dict[str, Any]) -> bool:
        return (part["length"], len(part["written"])) == (self.length, len(self.written))

    def bytes_per_step(self) -> int:
        return sum(each[0].nbytes for each in self.fields.values()) + sum(
            each.ring[0].nbytes for each in self.frames.values()
        )

    def _frames(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> Frames:
        if key not in self.frames:
            self.frames[key] = Frames(
                self.length, len(self.written), self.depths.get(key, 1), shape, dtype, self.allocator
            )
        return self.frames[key]

    def _field(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if key not in self.fields:
            self.fields[key] = self.allocator.array((len(self.written) * self.length, *shape), dtype)
        return self.fields[key]


def _steps_between(since: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The environments and the times of the steps from each environment's `since` up to its end."""
    return np.repeat(np.arange(len(ends)), ends - since), np.concatenate(list(map(np.arange, since, ends)))


def _with_stack(since: np.ndarray, ends: np.ndarray, depth: int) -> np.ndarray:
    """A step's observation is made of the frames that earlier steps led to."""
    return np.where(ends > since, since - depth, since)


def arrays_of(batch: TensorDict) -> dict[Key, np.ndarray]:
    leaves = batch.items(include_nested=True, leaves_only=True)
    return {(key,) if isinstance(key, str) else key: tensor.numpy(force=True) for key, tensor in leaves}
