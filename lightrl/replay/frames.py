"""One leaf of the observations in replay, with each frame stored once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightrl.replay.allocator import Allocator


class Frames:
    """A ring holds the frame that each step led to, and a pool the first frames of episodes, which no step led to.

    Stacks are rebuilt as `History` builds them: oldest first, and padded with the episode's first frame.

    Args:
        length: the steps of each environment that must stay readable.
        depth: the frames that an observation stacks along its first axis.
        shape, dtype: of one observation.
    """

    def __init__(
        self, length: int, num_envs: int, depth: int, shape: tuple[int, ...], dtype: Any, allocator: Allocator
    ) -> None:
        self.depth, self.shape, self.dtype, self.allocator, self.num_envs = depth, shape, dtype, allocator, num_envs
        self.rows = length + depth  # the oldest step's stack reaches further back
        self.frame_size = int(np.prod(shape)) // depth
        cells = self.rows * num_envs
        self.ring = allocator.tensor((cells, self.frame_size), dtype)
        self.pool = allocator.tensor((num_envs, self.frame_size), dtype)
        self.start = allocator.array((cells,), np.int32)  # 1 + the pool's row if an episode starts at this step, else 0
        self.cells_used = 0
        self._free = list(range(num_envs))

    def add(
        self, envs: np.ndarray, times: np.ndarray, before: np.ndarray, after: np.ndarray, first: np.ndarray
    ) -> None:
        """Takes [B, 1] environments and, for their next [B, T] `times`, both observations and `is_init`."""
        before, after = (each.reshape(*times.shape, self.depth, self.frame_size) for each in (before, after))
        if (fresh := times[:, 0] == 0).any():  # replay may begin in the middle of an episode
            self._put(self.ring, self._cells(envs[fresh], np.arange(-self.depth, 0)), before[fresh, 0])
        cells = self._cells(envs, times)
        self._put(self.ring, cells, after[:, :, -1])
        self.cells_used = max(self.cells_used, min(int(times.max()) + self.depth + 1, self.rows) * self.num_envs)
        overwritten = self.start[cells]
        self._free += (overwritten[overwritten > 0] - 1).tolist()
        self.start[cells] = 0
        if count := int(first.sum()):
            rows = self._claim(count)
            self._put(self.pool, rows, before[first, -1])
            self.start[cells[first]] = rows + 1

    def before(self, envs: np.ndarray, times: np.ndarray) -> Tensor:
        """[*times.shape, ...], the observations that these steps acted on."""
        cells = self._cells(envs[..., None], times[..., None] + np.arange(-self.depth, 1))
        return self._stack(cells[..., :-1], self.start.take(cells[..., 1:]))

    def after(self, envs: np.ndarray, times: np.ndarray) -> Tensor:
        """Those that they led to, before any reset."""
        cells = self._cells(envs[..., None], times[..., None] + np.arange(1 - self.depth, 1))
        starts = np.zeros(cells.shape, np.int32)
        starts[..., :-1] = self.start.take(cells[..., 1:])
        return self._stack(cells, starts)

    def _stack(self, cells: np.ndarray, starts: np.ndarray) -> Tensor:
        """`starts` is the start that directly follows each cell. The latest one pads all that comes before it."""
        frames = self.ring.index_select(0, self._index(cells.ravel()))
        if starts.any():
            for position in reversed(range(self.depth - 1)):
                later = starts[..., position + 1]
                starts[..., position] = np.where(later, later, starts[..., position])
            padded = np.flatnonzero(starts)
            frames.index_copy_(0, self._index(padded), self.pool.index_select(0, self._index(starts.take(padded) - 1)))
        return frames.view(*cells.shape[:-1], *self.shape)

    def _cells(self, envs: np.ndarray, times: np.ndarray) -> np.ndarray:
        return (times + self.depth) % self.rows * self.num_envs + envs

    def _index(self, rows: np.ndarray) -> Tensor:
        return torch.as_tensor(rows, dtype=torch.int64, device=self.allocator.device)

    def _put(self, target: Tensor, rows: np.ndarray, frames: np.ndarray) -> None:
        source = torch.from_numpy(frames).reshape(-1, self.frame_size).to(self.allocator.device)
        target.index_copy_(0, self._index(rows.ravel()), source)

    def _claim(self, count: int) -> np.ndarray:
        if count > len(self._free):
            held = self.pool
            self.pool = self.allocator.tensor((len(held) * 5 // 4 + count, self.frame_size), self.dtype)
            self.pool[: len(held)] = held
            self._free[:0] = reversed(range(len(held), len(self.pool)))
        return np.array([self._free.pop() for _ in range(count)])

    def state_dict(self) -> dict[str, Tensor]:
        """Through NumPy the ring's filled part is neither copied nor saved with the empty rest."""
        ring, start = self.ring[: self.cells_used].numpy(force=True), self.start[: self.cells_used]
        firsts = self.pool.index_select(0, self._index(start[start > 0] - 1)).cpu()
        return {"ring": torch.from_numpy(ring), "is_init": torch.from_numpy(start > 0), "firsts": firsts}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.cells_used = len(state["ring"])
        self.ring[: self.cells_used] = state["ring"]
        rows = self._claim(len(state["firsts"]))
        self._put(self.pool, rows, state["firsts"].numpy())
        self.start[np.flatnonzero(state["is_init"].numpy())] = rows + 1
