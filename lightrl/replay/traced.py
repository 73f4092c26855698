"""Replay's own memory as tensors, so that a graph can store a rollout and gather a sample."""

import copy
from typing import Any, Self, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.errors import Untraceable
from lightrl.fast.reads import Unwatched
from lightrl.replay.buffer import ReplayBuffer
from lightrl.replay.samplers import UniformSampler
from lightrl.replay.samples import LOST, gather
from lightrl.replay.storage import Storage, as_key

_LARGEST_FRAME = 256  # bytes, of which it keeps two a step


class TracedReplay(Unwatched):
    """It gives and keeps exactly what the buffer would. Indexed by slots, it gives their samples."""

    def __init__(self, replay: ReplayBuffer) -> None:
        self._replay, self._plan, self._storage = replay, replay.plan, replay.storage
        self._tensors = cast(Any, copy.copy(replay.storage))
        self._tensors.written = torch.from_numpy(replay.storage.written)
        self._tensors.fields = {key: torch.from_numpy(each) for key, each in replay.storage.fields.items()}
        self._tensors.frames = {}
        for key, frames in replay.storage.frames.items():
            frames.give_each_cell_a_row()
            self._tensors.frames[key] = own = copy.copy(frames)
            own.start = torch.from_numpy(frames.start)  # type: ignore[assignment]

    @classmethod
    def of(cls, replay: ReplayBuffer) -> Self | None:
        """None unless its parts are the stock ones, its frames small, and each environment has stored a step."""
        storage = replay.storage
        if not (type(replay) is ReplayBuffer and type(storage) is Storage and type(replay.sampler) is UniformSampler):
            return None
        is_small = sum(each.ring[0].nbytes for each in storage.frames.values()) <= _LARGEST_FRAME
        is_plain = storage.allocator.device.type == "cpu" and LOST not in storage.fields and not replay.drops_padding
        return cls(replay) if is_small and is_plain and storage.written.all() else None

    def stands_for(self, replay: ReplayBuffer) -> bool:
        """Whether that is still as it was."""
        is_same = replay is self._replay and replay.plan is self._plan and replay.storage is self._storage
        has_same_fields = len(replay.storage.fields) == len(self._tensors.fields)
        return is_same and has_same_fields and type(replay.sampler) is UniformSampler

    def write(self, rollout: TensorDict) -> None:
        """Puts the steps in their slots. The caller then adds them to `written`, so a trace has nothing to undo."""
        storage, steps = self._tensors, {as_key(key): each for key, each in rollout.items(True, True)}
        if ("feedback",) in steps:
            steps.pop(("next", "state"), None)
        observations = {each for key in storage.frames for each in (key, ("next", *key))}
        if steps.keys() != storage.fields.keys() | observations or len(rollout) != storage.num_envs:
            raise Untraceable("the rollout has other keys or rows than replay")
        envs = steps["collector", "traj_ids"][:, :1]
        times = storage.written[envs] + torch.arange(rollout.shape[1])
        slots = storage.slots(envs, times).flatten()
        for key, field in storage.fields.items():
            field.index_copy_(0, slots, steps[key].flatten(0, 1))
        for key, frames in storage.frames.items():
            frames.write(envs, times, steps[key], steps["next", *key], steps["is_init",])

    def __getitem__(self, slots: np.ndarray | Tensor) -> TensorDict:
        return gather(self._tensors if isinstance(slots, Tensor) else self._storage, self._plan, slots, None)  # type: ignore[arg-type]
