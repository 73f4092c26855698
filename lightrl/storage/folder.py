"""Choosing a run's folder, making it, and keeping other processes out of it."""

import errno
import glob
import itertools
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from lightrl.config import serialization
from lightrl.errors import UsageError, option
from lightrl.storage import files, layout, migrations
from lightrl.storage.experiment import Experiment, without_folder

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def choose(out: Path | None, resume: Path | None, name: str) -> Path:
    """Where the run will live. Refuses any choice that would overwrite another."""
    home = None if resume is None else layout.run_folder_of(resume)
    if resume is not None and (out is None or (home is not None and out.resolve() == home.resolve())):
        if home is None or resume.name != layout.LAST:
            raise UsageError(
                f"Only a run's last checkpoint is continued in place. To go on from {resume}, set {option('out')}."
            )
        return home
    if out is None:
        return _default_path(name, time.strftime("%Y%m%d-%H%M%S"))
    if (out / layout.CONFIG).exists():
        can_resume = (out / layout.CHECKPOINTS / layout.LAST).exists()
        otherwise = (
            f"continue it with {option('resume', out)}"
            if can_resume
            else f"start it again with {option('resume', 'auto')}"
        )
        raise UsageError(f"{out} already holds a run. Choose another {option('out')}, or {otherwise}.")
    _refuse_unless_empty(out)
    return out


def name_by_settings(name: str, algorithm: Any, task: Any, seed: int, project: Path | None = None) -> Path:
    """A folder that the same experiment finds again, after an upgrade too, and that no other does."""
    experiment = Experiment.of(algorithm, task, project)
    has_own_code = task.has_own_code or serialization.mentions_user_code(serialization.encode([algorithm, task]))
    has_data = experiment.contents and not (experiment.values["env"] == "Data" and task.environment)
    digest = experiment.digest() if has_own_code or has_data else migrations.first_digest([algorithm, task])
    path = _default_path(name, f"seed{seed}-{digest}")
    # It may have begun under an earlier release's name, or while the project was elsewhere.
    stem = glob.escape(path.name[: -len(digest)])
    if "env.source" in experiment.contents and name.endswith(f"-{task}"):  # or while its data had another name
        stem = f"{stem.partition('-')[0]}-*-seed{seed}-"
    for other in () if path.exists() else sorted(path.parent.glob(stem + "?" * len(digest))):
        with suppress(UsageError):
            if not experiment.differences(Experiment.in_config(layout.read_config(other))):
                return other
    return path


def find_own_run(path: Path, algorithm: Any, task: Any) -> Path | None:
    """The last checkpoint of the run that is there, if there is one and it got that far."""
    if not (path / layout.CONFIG).exists():
        _refuse_unless_empty(path)
        return None
    config = layout.read_config(path)
    kind, source = config["algorithm"]["$class"].rpartition(":")[2], config["env"]["settings"]["source"]
    is_other_task = isinstance(source, str) and without_folder(source) != without_folder(str(task.source))
    if is_other_task and (stored := Experiment.in_config(config)).contents:
        is_other_task = not Experiment.of(algorithm, task, None).has_data_of(stored)
    if kind != type(algorithm).__qualname__ or is_other_task:
        raise UsageError(f"{path} holds another run, of {kind} on {source}. Choose another {option('out')}.")
    return layout.find_checkpoint(path) if any((path / layout.CHECKPOINTS).glob("[!.]*.ckpt")) else None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it ends. A marker file would outlive a kill."""
    lock = filelock.FileLock(path / ".lock", fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            raise UsageError(
                f"Another process is training in {path}. Stop it, or choose another {option('out')}."
            ) from None
        except NotImplementedError:  # some cluster file systems have no locks
            pass
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise UsageError(
                    f"Cannot write in {path}: {error.strerror}. Choose another {option('out')}."
                ) from error
        yield


def _default_path(name: str, suffix: str) -> Path:
    return Path("runs", re.sub(r"[^\w.]+", "-", name).strip("-.").lower()[:60] + f"-{suffix}")


def _refuse_unless_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(not entry.name.startswith(".") for entry in out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Choose another {option('out')}.")


def create(path: Path, stack: ExitStack, *, fresh_name: bool) -> Path:
    """Makes the folder and locks it. A name that we chose gets a number if another run took it in the same second."""
    try:
        for attempt in itertools.count(1):
            made = path if attempt == 1 else path.with_name(f"{path.name}-{attempt}")
            try:
                made.mkdir(parents=True, exist_ok=not fresh_name)
                break
            except FileExistsError:
                if not made.is_dir():
                    raise
    except OSError as error:
        raise UsageError(
            f"Cannot make the run folder {path}: {error.strerror}. Choose another {option('out')}."
        ) from error
    stack.enter_context(locked(made.absolute()))
    if (made / layout.CONFIG).exists():
        raise UsageError(f"Another run has just taken {made}. Choose another {option('out')}.")
    return made


def take_metrics(path: Path, resume: Path) -> None:
    """For a run that is continued in a new folder."""
    home = layout.run_folder_of(resume)
    for name in (layout.METRICS, layout.JOURNAL) if home is not None and not home.samefile(path) else ():
        with files.writing(path / name), suppress(FileNotFoundError):
            shutil.copyfile(Path(str(home), name), path / name)
