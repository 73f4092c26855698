"""The storage under replay: a ring of steps for each environment."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

Key = tuple[str, ...]


class StepStore:
    """A step is addressed by its environment and its time: the count of that environment's steps before it.

    Attributes:
        written: [num_envs], how many steps each environment has added in all.
    """

    def __init__(self, capacity: int, num_envs: int) -> None:
        self.length = capacity // num_envs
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
        slots = self.slots(envs[:, None], self.written[envs, None] + np.arange(count))
        for key, values in steps.items():
            self._field(key, values.shape[2:], values.dtype)[slots] = values
        self.written[envs] += count
        return slots

    def read(self, key: Key, slots: np.ndarray) -> np.ndarray:
        return self.fields[key].take(slots, axis=0)

    def state_dict(self) -> dict[str, Any]:
        slots = self.held_slots()
        fields = [[list(key), torch.from_numpy(self.read(key, slots))] for key in self.fields]
        return {"length": self.length, "written": self.written.tolist(), "fields": fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written = np.array(state["written"], np.int64)
        slots = self.held_slots()
        for key, tensor in state["fields"]:
            values = tensor.numpy()
            self._field(tuple(key), values.shape[1:], values.dtype)[slots] = values

    def _field(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if key not in self.fields:  # the system commits the memory only as it is written
            self.fields[key] = np.zeros((len(self.written) * self.length, *shape), dtype)
        return self.fields[key]


def arrays_of(batch: TensorDict) -> dict[Key, np.ndarray]:
    leaves = batch.items(include_nested=True, leaves_only=True)
    return {(key,) if isinstance(key, str) else key: tensor.numpy(force=True) for key, tensor in leaves}
