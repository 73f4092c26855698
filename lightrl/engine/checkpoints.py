"""Writing checkpoint files, and the side file that holds state too large for them."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from lightrl import storage


def save(trainer: Trainer, folder: Path, frames: int, bulk: Any, copies: Sequence[str]) -> list[Path]:
    """Writes last.ckpt and its named copies. The side file comes first, so last.ckpt never lacks its own."""
    if bulk is not None:
        with storage.replacing(_bulk_path(folder, frames)) as draft:
            torch.save(bulk, draft)
    paths = [folder / name for name in copies]
    with storage.replacing(folder / "last.ckpt") as last:
        trainer.save_checkpoint(last, weights_only=False)  # which here means: keep the optimisers
        for path in paths:
            with storage.replacing(path) as draft:
                shutil.copyfile(last, draft)
    for outdated in set(folder.glob("replay-*.pt")) - {_bulk_path(folder, frames)}:
        outdated.unlink()
    return [folder / "last.ckpt", *paths]


def save_snapshot(trainer: Trainer, folder: Path, frames: int) -> Path:
    """A checkpoint for an evaluator to score, which becomes best.ckpt if it wins."""
    path = folder / f".snapshot-{frames:010d}.ckpt"
    trainer.save_checkpoint(path, weights_only=False)
    return path


def remove_snapshots(folder: Path) -> None:
    for left_by_a_killed_run in folder.glob(".snapshot-*.ckpt"):
        left_by_a_killed_run.unlink()


def read_bulk(checkpoint: Path, frames: int) -> Any:
    """None if it is gone: only the last checkpoint keeps its side file."""
    path = _bulk_path(checkpoint.parent, frames)
    return torch.load(path, weights_only=True, mmap=True) if path.is_file() else None


def numbered_name(frames: int) -> str:
    return f"frames-{frames:010d}.ckpt"


def _bulk_path(folder: Path, frames: int) -> Path:
    return folder / f"replay-{frames:010d}.pt"
