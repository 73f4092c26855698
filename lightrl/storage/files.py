"""Writing a file so that a kill or a full disk leaves the last good one."""

import errno
import glob
import json
import math
import os
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightrl.aliases import Plain
from lightrl.errors import RunError, UsageError, option
from lightrl.storage import layout

_OF_TRAINING = (layout.CONFIG, layout.JOURNAL, layout.METRICS, layout.SUMMARY)
_DRAFTS: set[Path] = set()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write. It takes the file's place only when whole."""
    with _draft(path.with_name(f".{path.name}.draft")) as draft, writing(path):
        yield draft
        _sync(draft)
        rename(draft, path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill. It gets its name only when whole."""
    with _draft(path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")) as draft, writing(path):
        draft.mkdir(parents=True)
        yield draft
        for each in filter(Path.is_file, draft.rglob("*")):
            _sync(each)
        rename(draft, path)
    for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*.draft"):
        _remove(left_by_a_kill)


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    _DRAFTS.add(path)
    try:
        yield path
    finally:
        _remove(path)
        _DRAFTS.discard(path)


def remove_drafts() -> None:
    """For a process that is about to end while it may be writing."""
    for each in list(_DRAFTS):
        _remove(each)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _sync(path: Path) -> None:
    """Or a power cut could leave the new name on an empty file."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def require_writable(folder: Path) -> None:
    """For a check before long work."""
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not os.access(existing, os.W_OK):
        raise UsageError(f"Cannot write in {existing}, which is read-only. Choose another place.")


def output_path(out: str | os.PathLike[str], *suffixes: str) -> Path:
    """Refuses, before long work, a file that could not be written in one of these formats."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"Cannot tell the format of {path}. End it with {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise UsageError(f"There is no folder {path.parent} to write {path.name} in.")
    require_writable(path.parent)
    return path


def rename(source: Path, target: Path) -> Path:
    """Windows refuses while another process, such as `lightrl eval`, is reading the target."""
    for pause in (0.05, 0.2, 0.75, 2.0):
        try:
            return source.replace(target)
        except PermissionError:
            time.sleep(pause)
    return source.replace(target)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = f"Make room, or choose another {option('out')}."
            if path.parent.name == layout.CHECKPOINTS or path.name in _OF_TRAINING:
                remedy = f"The last checkpoint is unharmed. Make room, then continue the run with {option('resume')}."
        elif error.errno == errno.ENOENT:
            remedy = "The folder has been moved or deleted."
        else:
            remedy = f"Check its permissions, or choose another {option('out')}."
        raise RunError(f"Cannot write in {path.parent}: {error.strerror or error}. {remedy}") from error


def write_tensors(path: Path, content: object) -> None:
    import torch

    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch wraps what the file raised
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def is_whole(path: Path) -> bool:
    """Whether a file from `write_tensors` matches its checksums, which torch does not look at."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # damage takes many forms in the zip reader
        return False


def write_json(path: Path, content: Plain) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(finite(content), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def finite(content: object) -> Any:
    """With None for NaN and the infinities, which JSON lacks."""
    if isinstance(content, dict):
        return {key: finite(value) for key, value in content.items()}
    if isinstance(content, list):
        return [finite(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content
