"""The storage under replay: a ring of steps for each environment."""

from collections.abc import Mapping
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

    def held_slots(self) -> np.ndarray:
        return np.concatenate([env * self.length + np.arange(size) for env, size in enumerate(self.sizes)])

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

    def state_dict(self) -> dict[str, Any]:
        slots = self.held_slots()
        fields = [[list(key), torch.from_numpy(self.read(key, slots))] for key in self.fields]
        frames = [[list(key), list(leaf.shape), leaf.state_dict()] for key, leaf in self.frames.items()]
        return {"length": self.length, "written": self.written.tolist(), "fields": fields, "frames": frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written = np.array(state["written"], np.int64)
        slots = self.held_slots()
        for key, tensor in state["fields"]:
            values = tensor.numpy()
            self._field(tuple(key), values.shape[1:], values.dtype)[slots] = values
        for key, shape, saved in state["frames"]:
            self._frames(tuple(key), tuple(shape), saved["ring"].numpy().dtype).load_state_dict(saved)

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


def arrays_of(batch: TensorDict) -> dict[Key, np.ndarray]:
    leaves = batch.items(include_nested=True, leaves_only=True)
    return {(key,) if isinstance(key, str) else key: tensor.numpy(force=True) for key, tensor in leaves}
