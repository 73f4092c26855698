"""From examples as people keep them to one form: [N, C, H, W] pictures or [N, D] vectors, in bytes where possible."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightrl.errors import UsageError


def gather(source: Dataset | DataLoader) -> np.ndarray:
    """One pass. Of a tuple or a dictionary, such as (image, label), the first entry is taken."""
    items: Iterable[object] = source  # type: ignore[assignment]
    if not isinstance(source, DataLoader | IterableDataset):
        items = (source[index] for index in range(len(source)))  # type: ignore[arg-type]
    arrays = [_first_array(item) for item in items]
    batched = isinstance(source, DataLoader) and source.batch_sampler is not None
    shapes = {array.shape[1:] if batched else array.shape for array in arrays}
    if len(shapes) != 1:
        raise UsageError(f"Examples must all have one shape, but there are {sorted(shapes)[:3] or 'no examples'}.")
    return np.concatenate(arrays) if batched else np.stack(arrays)


def _first_array(item: object) -> np.ndarray:
    if isinstance(item, Mapping):
        item = item["image"] if "image" in item else next(iter(item.values()))
    elif isinstance(item, tuple | list) and not np.isscalar(item[0]):
        item = item[0]
    return item.numpy(force=True) if isinstance(item, torch.Tensor) else np.array(item)


def standard_form(array: np.ndarray) -> np.ndarray:
    """Bytes stand for 0 to 1. Floats that are not 255ths stay floats, whatever their range."""
    if array.dtype.kind not in "biuf":
        raise UsageError(f"Examples must be numbers, not {array.dtype}.")
    if array.ndim not in (2, 3, 4) or not array.size:
        raise UsageError(
            f"Examples must be an array of [N, D], [N, H, W] or [N, H, W] with channels, not {array.shape}."
        )
    if array.dtype.kind == "f" and not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
        raise UsageError(f"Example {finite.argmin()} holds a NaN or an infinity. Remove it.")
    array = _as_bytes(_channels_first(array))
    if array.ndim == 4:
        if array.shape[1] == 4 and array.dtype == np.uint8 and (array[:, 3] == 255).all():  # opaque
            array = array[:, :3]
        if array.shape[1] == 3 and (array == array[:, :1]).all():  # grey
            array = array[:, :1]
    return np.array(array, order="C")


def _channels_first(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2:
        side = math.isqrt(array.shape[1])
        return array.reshape(-1, 1, side, side) if side >= 8 and side**2 == array.shape[1] else array
    if array.ndim == 3:
        return array[:, None]
    return array.transpose(0, 3, 1, 2) if array.shape[3] < array.shape[1] else array  # channels are the shorter end


def _as_bytes(array: np.ndarray) -> np.ndarray:
    low, high = float(array.min()), float(array.max())
    if low < 0 or high > 255:
        return array.astype(np.float32)
    if array.dtype.kind != "f":
        array = array.astype(np.uint8, copy=False)
        return array * np.uint8(255) if high <= 1 else array
    levels = array.astype(np.float32) * (255 if high <= 1 else 1)
    whole = np.abs(levels - np.rint(levels)).max() < 0.07  # half precision's error
    return np.rint(levels).astype(np.uint8) if whole else array.astype(np.float32)


def as_floats(examples: torch.Tensor) -> torch.Tensor:
    return examples / 255 if examples.dtype == torch.uint8 else examples
