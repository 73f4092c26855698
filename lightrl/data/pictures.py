"""Saving pictures."""

from pathlib import Path

import numpy as np
from PIL import Image

from lightrl.storage.files import replacing


def save_grid(images: np.ndarray, path: Path, columns: int = 8) -> None:
    """[N, C, H, W] values from 0 to 1, in rows. Unless there are three channels, the first is shown in grey."""
    images = np.nan_to_num(images if images.shape[1] == 3 else images[:, :1].repeat(3, 1)).clip(0, 1)
    tiles = np.pad(images, ((0, -len(images) % columns), (0, 0), (1, 1), (1, 1)), constant_values=0.5)
    grid = np.concatenate([np.concatenate(row, 2) for row in tiles.reshape(-1, columns, *tiles.shape[1:])], 1)
    with replacing(path) as draft:
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.rint(255 * grid.transpose(1, 2, 0)).astype(np.uint8)).save(draft, "PNG")
