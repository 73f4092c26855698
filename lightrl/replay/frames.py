"""One leaf of the observations in replay, with each frame stored once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightrl.envs.history import library_of
from lightrl.replay.allocator import Allocator

_CELLS_AT_ONCE = 4096


def rows_of(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])


class Frames:
    """A ring holds the frame that each step led to, and a pool the first frames of episodes, which no step led to.

    Stacks are rebuilt as `FrameStack` builds them: oldest first, and padded with the episode's first frame.

    Args:
        length: the steps of each environment that must stay readable.
        depth: the frames that an observation stacks along its first axis.
        shape, dtype: of one observation.
    """

    def __init__(
        self, length: int, num_envs: int, depth: int, shape: tuple[int, ...], dtype: np.dtype, allocator: Allocator
    ) -> None:
        self.depth, self.shape, self.dtype, self.allocator, self.num_envs = depth, shape, dtype, allocator, num_envs
        self.rows = length + depth  # the oldest step's stack reaches further back
        self.frame_size = int(np.prod(shape)) // depth
        cells = self.rows * num_envs
        self.ring = allocator.tensor((cells, self.frame_size), dtype)
        self.pool = allocator.tensor((num_envs, self.frame_size), dtype)
        self.start = allocator.array((cells,), np.int32)  # 1 + the pool's row if an episode starts at this step, else 0
        self._free: list[int] | None = list(range(num_envs))  # None once each cell has a row of its own

    def add(
        self, envs: np.ndarray, times: np.ndarray, before: np.ndarray, after: np.ndarray, first: np.ndarray
    ) -> None:
        """Takes [B, 1] environments and, for their next [B, T] `times`, both observations and `is_init`."""
        before, after = (each.reshape(*times.shape, self.depth, self.frame_size) for each in (before, after))
        fresh = times[:, 0] == 0
        if np.count_nonzero(fresh):  # replay may begin in the middle of an episode
            self._put(self.ring, self._cells(envs[fresh], np.arange(-self.depth, 0)), before[fresh.nonzero()[0], 0])
        cells = self._cells(envs, times)
        self._put(self.ring, cells, after[:, :, -1])
        self._mark_starts(cells, first, before[(*first.nonzero(), -1)])

    def _mark_starts(self, cells: np.ndarray, first: np.ndarray, first_frames: np.ndarray) -> None:
        if self._free is None:
            self.start[cells] = (cells + 1) * first
            return self._put(self.pool, cells[first], first_frames)
        overwritten = self.start[cells]
        if np.count_nonzero(overwritten):
            self._free += (overwritten[overwritten > 0] - 1).tolist()
            self.start[cells] = 0
        if len(first_frames):
            rows = self._claim(len(first_frames))
            self._put(self.pool, rows, first_frames)
            self.start[cells[first]] = rows + 1

    def give_each_cell_a_row(self) -> None:
        """Of the pool. That takes more memory, and no bookkeeping that a graph could not do."""
        cells, held = np.flatnonzero(self.start), self.pool
        self.pool, self._free = self.allocator.tensor(self.ring.shape, self.dtype), None
        self._put(self.pool, cells, self._take(held, self.start[cells] - 1))
        self.start[cells] = cells + 1

    def write(self, envs: Any, times: Any, before: Tensor, after: Tensor, first: Tensor) -> None:
        """`add` for a graph, once each cell has a row and each environment a step."""
        cells: Any = self._cells(envs, times).flatten()
        for target, frames in ((self.pool, before), (self.ring, after)):
            target.index_copy_(0, cells, frames.reshape(len(cells), self.depth, -1)[:, -1])
        self.start[cells] = ((cells + 1) * first.flatten()).int()

    def before(self, envs: np.ndarray, times: np.ndarray) -> Tensor:
        """[*times.shape, ...], the observations that these steps acted on."""
        if self.depth == 1:
            starts = self.start.take(self._cells(envs, times))
            return self._stack(self._cells(envs, times - 1)[..., None], starts[..., None])
        cells = self._cells(envs[..., None], times[..., None] + library_of(times).arange(-self.depth, 1))
        return self._stack(cells[..., :-1], self.start.take(cells[..., 1:]))

    def after(self, envs: np.ndarray, times: np.ndarray) -> Tensor:
        """Those that they led to, before any reset."""
        if self.depth == 1:
            return self._stack(self._cells(envs, times)[..., None], None)
        library = library_of(times)
        cells = self._cells(envs[..., None], times[..., None] + library.arange(1 - self.depth, 1))
        starts = library.zeros(cells.shape, dtype=library.int32)
        starts[..., :-1] = self.start.take(cells[..., 1:])
        return self._stack(cells, starts)

    def _stack(self, cells: np.ndarray, starts: np.ndarray | None) -> Tensor:
        """`starts` is the start that directly follows each cell. The latest one pads all that comes before it."""
        frames, is_traced = self._take(self.ring, cells.ravel()), isinstance(cells, Tensor)
        if starts is not None and (is_traced or np.count_nonzero(starts)):
            for position in reversed(range(self.depth - 1)):
                later = starts[..., position + 1]
                starts[..., position] = library_of(starts).where(later > 0, later, starts[..., position])
            if is_traced:
                rows = starts.ravel() - 1
                frames = self._take(self.pool, rows.clip(0)).where(rows[:, None] >= 0, frames)
            else:
                padded = np.flatnonzero(starts)
                firsts = self._take(self.pool, starts.take(padded) - 1)
                frames[padded if self.ring.is_cpu else self._index(padded)] = firsts
        return torch.as_tensor(frames.reshape(*cells.shape[:-1], *self.shape))

    def _take(self, source: Tensor, rows: np.ndarray) -> Any:
        """An array on the CPU, where NumPy's calls cost a fraction of torch's."""
        if source.is_cpu and not isinstance(rows, Tensor):
            return source.numpy().take(rows, 0)
        return source.index_select(0, self._index(rows))

    def _cells(self, envs: np.ndarray, times: np.ndarray) -> np.ndarray:
        return (times + self.depth) % self.rows * self.num_envs + envs

    def _index(self, rows: np.ndarray) -> Tensor:
        return torch.as_tensor(rows, dtype=torch.int64, device=self.allocator.device)

    def _put(self, target: Tensor, rows: np.ndarray, frames: np.ndarray) -> None:
        frames = frames.reshape(rows.size, self.frame_size)
        if target.is_cpu:
            target.numpy()[rows.ravel()] = frames
        else:
            target.index_copy_(0, self._index(rows.ravel()), torch.as_tensor(frames).to(target.device))

    def _claim(self, count: int) -> np.ndarray:
        assert self._free is not None
        if count > len(self._free):
            held = self.pool
            self.pool = self.allocator.tensor((len(held) * 5 // 4 + count, self.frame_size), self.dtype)
            self.pool[: len(held)] = held
            self._free[:0] = reversed(range(len(held), len(self.pool)))
        return np.array([self._free.pop() for _ in range(count)])

    def save_all(self, most_written: int) -> dict[str, Tensor]:
        """Through NumPy the ring's filled part is neither copied nor saved with the empty rest."""
        filled = slice((most_written + self.depth) * self.num_envs)
        return self._with_starts(torch.from_numpy(self.ring[filled].numpy(force=True)), self.start[filled])

    def save(self, envs: np.ndarray, times: np.ndarray) -> dict[str, Tensor]:
        """The frames that these [N] steps led to, and those that any of them began an episode with."""
        cells = self._cells(envs, times)
        return self._with_starts(self.ring.index_select(0, self._index(cells)).cpu(), self.start[cells])

    def _with_starts(self, ring: Tensor, start: np.ndarray) -> dict[str, Tensor]:
        firsts = self.pool.index_select(0, self._index(start[start > 0] - 1)).cpu()
        return {"ring": ring, "is_init": torch.from_numpy(start > 0), "firsts": firsts}

    def load(self, saved: dict[str, Tensor], places: np.ndarray, envs: np.ndarray, times: np.ndarray) -> None:
        """Takes the frames at these [N] places in what was saved, as those of these steps."""
        ring, is_init, firsts = (saved[name].numpy() for name in ("ring", "is_init", "firsts"))
        first_rows, cells = is_init.cumsum() - 1, self._cells(envs, times)
        for begin in range(0, len(cells), _CELLS_AT_ONCE):
            some, into = places[begin : begin + _CELLS_AT_ONCE], cells[begin : begin + _CELLS_AT_ONCE]
            self._put(self.ring, into, ring[some])
            self._mark_starts(into, is_init[some], firsts[first_rows[some[is_init[some]]]])
