"""Writing checkpoint files, and the side files that hold state too large for them."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from lightrl import storage
from lightrl.distributed import collectives


def save(trainer: Trainer, folder: Path, frames: int, bulk: Any, copies: Sequence[str]) -> list[Path]:
    """Writes last.ckpt and its named copies. It comes last, so it never lacks a file that it speaks of."""
    if bulk is not None:
        storage.write_tensors(_bulk_path(folder, frames, collectives.rank), bulk)
    paths, staged = [folder / name for name in copies], folder / ".next.draft"
    try:
        trainer.save_checkpoint(staged, weights_only=False)  # which here means: keep the optimisers
        if collectives.rank == 0:
            for path in paths:
                with storage.replacing(path) as draft:
                    shutil.copyfile(staged, draft)
            staged.replace(folder / "last.ckpt")
            for outdated in set(folder.glob("replay-*.pt")) - set(folder.glob(f"replay-{frames:010d}*.pt")):
                outdated.unlink()
    finally:
        if collectives.rank == 0:
            staged.unlink(missing_ok=True)
    collectives.gather(None)  # or another learner could start its next side file while we clear old ones
    return [folder / "last.ckpt", *paths]


def save_snapshot(trainer: Trainer, folder: Path, frames: int) -> Path:
    """A checkpoint for an evaluator to score, which becomes best.ckpt if it wins."""
    path = folder / f".snapshot-{frames:010d}.ckpt"
    trainer.save_checkpoint(path, weights_only=False)
    return path


def remove_leftovers(folder: Path) -> None:
    for left_by_a_killed_run in (*folder.glob(".snapshot-*.ckpt"), *folder.glob(".*.draft")):
        left_by_a_killed_run.unlink()


def read_bulk(checkpoint: Path, frames: int, learners: int) -> list[Any] | None:
    """Each learner's. None if any is damaged, or gone: only the last checkpoint keeps its side files."""
    paths = [_bulk_path(checkpoint.parent, frames, rank) for rank in range(learners)]
    whole = all(map(storage.is_whole, paths))
    return [torch.load(path, weights_only=True, mmap=True) for path in paths] if whole else None


def numbered_name(frames: int) -> str:
    return f"frames-{frames:010d}.ckpt"


def _bulk_path(folder: Path, frames: int, rank: int) -> Path:
    return folder / f"replay-{frames:010d}{f'-learner{rank}' if rank else ''}.pt"
