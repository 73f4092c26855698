"""Stored runs: their layout, their format version, and reading and writing their files safely."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from lightrl.errors import RunError, UsageError, suggest

FORMAT_VERSION = 1
KEY = "lightrl"  # our entry in a Lightning checkpoint
CONFIG, METRICS, SUMMARY, CHECKPOINTS = "config.json", "metrics.csv", "summary.json", "checkpoints"
RECIPE, OBJECTS = "recipe.py", "objects.pkl"


class Damaged(UsageError):
    """A file that cannot be read as a checkpoint."""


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
    if last.is_file() or any(last.parent.glob("[!.]*.ckpt")):  # see `read_newest_whole`
        return last
    if (path / CONFIG).is_file():
        raise UsageError(
            f"The run in {path} has no checkpoint: it has not reached its first, or ended before it. To start it "
            "again there, repeat its command with --resume auto."
        )
    runs = [str(config.parent) for config in path.glob(f"*/{CONFIG}")]
    raise UsageError(f"{path} is not a run folder: it has no {CONFIG}. {suggest('', runs) if runs else ''}".strip())


def run_folder_of(checkpoint: Path) -> Path | None:
    folder = Path(os.path.normpath(checkpoint.parent / os.pardir))
    return folder if (folder / CONFIG).is_file() else None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain values only: reading executes nothing."""
    import torch

    try:
        if not is_whole(path):
            raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or the storage loader
        raise Damaged(
            f"{path} is damaged or is not a checkpoint ({type(error).__name__}). Try another file from the run's "
            f"{CHECKPOINTS} folder."
        ) from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise UsageError(f"{path} was not written by lightrl. Give a run folder or one of its .ckpt files.")
    _check_version(checkpoint[KEY], path)
    return checkpoint


def read_newest_whole(path: Path) -> tuple[Path, dict[str, Any], list[str]]:
    """The path read, its checkpoint, and what to tell the user. A damaged last.ckpt gives way to the newest other."""
    try:
        return path, read_checkpoint(path), []
    except Damaged:
        whole = []
        numbered = sorted(path.parent.glob("frames-*.ckpt"), reverse=True)
        for others in (numbered, [path.with_name("best.ckpt")]) if path.name == "last.ckpt" else ():
            whole += [(other, read_checkpoint(other)) for other in islice(filter(is_whole, others), 1)]
        if not whole:
            raise
    other, checkpoint = max(whole, key=lambda found: found[1][KEY]["clock"]["frames"])
    frames = checkpoint[KEY]["clock"]["frames"]
    return other, checkpoint, [f"last.ckpt is damaged or missing, so {other.name}, of frame {frames:,}, is used."]


def is_whole(path: Path) -> bool:
    """Whether a file from `write_tensors` matches its checksums, which torch does not look at."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # damage takes many forms in the zip reader
        return False


def write_tensors(path: Path, content: Any) -> None:
    import torch

    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch wraps what the file raised
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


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
        with writing(path):
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write in {path.parent}: {error.strerror or error}. The last checkpoint is unharmed. "
            "Make room, then continue with --resume."
        ) from error


def _check_version(stored: Any, path: Path) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} was not written by lightrl: it has no format_version.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {version}, and this lightrl reads up to {FORMAT_VERSION}. Upgrade lightrl."
        )
