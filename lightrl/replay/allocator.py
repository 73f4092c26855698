"""Where replay's arrays live: in memory, in a file or on a GPU, and whether they will fit there."""

import math
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike

from lightrl.errors import UsageError
from lightrl.runtime import machine, text
from lightrl.runtime.devices import CPU


@dataclass(frozen=True)
class Allocator:
    """Memory and files are committed only as they are written.

    Args:
        device: of tensors, which hold the observations.
        folder: if given, whatever would be in memory is in files there.
    """

    device: torch.device = CPU
    folder: Path | None = None

    def __str__(self) -> str:
        return f"on {self.device}" if self.device != CPU else f"in {self.folder or 'memory'}"

    def array(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        if self.folder is None or not math.prod(shape):
            return np.zeros(shape, dtype)
        with tempfile.TemporaryFile(dir=self.folder) as file:  # it has no name, so even a killed run leaves nothing
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))

    def tensor(self, shape: tuple[int, ...], dtype: DTypeLike) -> torch.Tensor:
        if self.device == CPU:
            return torch.from_numpy(self.array(shape, dtype))
        return torch.zeros(shape, dtype=torch.from_numpy(np.zeros(0, dtype)).dtype, device=self.device)

    def require(self, reserved: int, written: int) -> None:
        """Refuses a replay of `reserved` bytes, of which this run will write `written`, unless it fits."""
        remedy = "Lower buffer_size, or set replay_folder to keep it on disk."
        if self.device.type == "cuda":
            needed, free = reserved, torch.cuda.mem_get_info(self.device)[0]
            remedy = "Lower buffer_size, or set replay_device='cpu'."
        elif self.folder is not None:
            needed, free = reserved, self._free_disk(self.folder)
            remedy = "Lower buffer_size, or choose another replay_folder."
        else:
            needed, free = written if _can_reserve(reserved) else reserved, machine.free_memory()
        if needed > free:
            sizes = f"Replay needs {text.size(needed)} {self}, where {text.size(free)} is free."
            raise UsageError(f"{sizes} {remedy} Frames stacked by frame_stack are stored once, unlike an env's own.")

    @staticmethod
    def _free_disk(folder: Path) -> int:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UsageError(f"Cannot write in replay_folder ({error}). Choose another.") from error
        return shutil.disk_usage(folder).free


def _can_reserve(size: int) -> bool:
    try:
        np.empty(size, np.uint8)
    except (MemoryError, ValueError):
        return False
    return True
