"""For acting, which is written once for NumPy's arrays and for tensors."""

from typing import TypeAlias, TypeVar

import numpy as np
import torch
from gymnasium import Space

from lightrl.envs.history import library_of

Array = TypeVar("Array", np.ndarray, torch.Tensor)
Rows: TypeAlias = np.ndarray | torch.Tensor  # [N, ...], with a row for each environment


def blank(space: Space, rows: int) -> torch.Tensor:
    return torch.from_numpy(np.zeros((rows, *(space.shape or ())), space.dtype))


def beside(other: Array, values: np.ndarray) -> Array:
    """The values, in the library and on the device of `other`."""
    return values if isinstance(other, np.ndarray) else torch.tensor(values.tolist(), device=other.device)


def pick(table: Rows, columns: Rows) -> Rows:
    """[N], the entry of each row in its own column."""
    return table[library_of(table).arange(len(table), device=table.device), columns]
