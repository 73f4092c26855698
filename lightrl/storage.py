"""Stored runs: their layout, their format version, and reading and writing their files safely."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightrl.errors import UsageError, suggest

FORMAT_VERSION = 1
KEY = "lightrl"  # our entry in a Lightning checkpoint
CONFIG, METRICS, SUMMARY, CHECKPOINTS = "config.json", "metrics.csv", "summary.json", "checkpoints"
RECIPE, OBJECTS = "recipe.py", "objects.pkl"


def find_checkpoint(run: str | os.PathLike[str]) -> Path:
    """The file itself, or a run folder's last checkpoint."""
    path = Path(run).expanduser()
    if path.is_file():
        return path
    if not path.exists():
        neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(str(path), neighbours) if neighbours else "Give a run folder or a .ckpt file."
        raise UsageError(f"There is no run at {path}. {hint}")
    last = path / CHECKPOINTS / "last.ckpt"
    if last.is_file():
        return last
    if (path / CONFIG).is_file():
        raise UsageError(f"The run in {path} has no checkpoint: it has not reached its first, or ended before it.")
    runs = [str(config.parent) for config in path.glob(f"*/{CONFIG}")]
    raise UsageError(f"{path} is not a run folder: it has no {CONFIG}. {suggest('', runs) if runs else ''}".strip())


def run_folder_of(checkpoint: Path) -> Path | None:
    folder = Path(os.path.normpath(checkpoint.parent / os.pardir))
    return folder if (folder / CONFIG).is_file() else None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain values only: reading executes nothing."""
    import torch

    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or the storage loader
        raise UsageError(
            f"{path} is damaged or is not a checkpoint ({type(error).__name__}). Try another file from the run's "
            f"{CHECKPOINTS} folder."
        ) from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise UsageError(f"{path} was not written by lightrl. Give a run folder or one of its .ckpt files.")
    _check_version(checkpoint[KEY], path)
    return checkpoint


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
    _check_version(config, path)
    return config


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write. It takes the file's place only when whole, so a crash leaves the old one."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _check_version(stored: Any, path: Path) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} was not written by lightrl: it has no format_version.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {version}, and this lightrl reads up to {FORMAT_VERSION}. Upgrade lightrl."
        )
