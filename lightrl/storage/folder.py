"""Making a run folder, and recording in it what was run."""

import hashlib
import itertools
import json
import platform
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle
import filelock

import lightrl
from lightrl import storage
from lightrl.config import serialization
from lightrl.errors import UsageError

_PACKAGES = ("torch", "lightning", "torchrl", "tensordict", "gymnasium", "numpy")


@dataclass(frozen=True)
class Origin:
    """The recipe file that a run came from, if any, and its text when it was loaded."""

    path: Path | None = None
    text: bytes = b""

    @property
    def name(self) -> str | None:
        return None if self.path is None else self.path.stem


def choose(out: Path | None, resume: Path | None, name: str) -> Path:
    """Where the run will live. Refuses any choice that would overwrite another."""
    home = None if resume is None else storage.run_folder_of(resume)
    if resume is not None and (out is None or (home is not None and out.resolve() == home.resolve())):
        if home is None or resume.name != "last.ckpt":
            raise UsageError(f"Only a run's last checkpoint is continued in place. To go on from {resume}, set --out.")
        return home
    if out is None:
        return _default_path(name, time.strftime("%Y%m%d-%H%M%S"))
    if (out / storage.CONFIG).exists():
        can_resume = (out / storage.CHECKPOINTS / "last.ckpt").exists()
        otherwise = f"continue it with --resume {out}" if can_resume else "start it again with --resume auto"
        raise UsageError(f"{out} already holds a run. Choose another --out, or {otherwise}.")
    _refuse_unless_empty(out)
    return out


def name_by_settings(name: str, algorithm: Any, env: Any, seed: int) -> Path:
    """A folder that the same command finds again, and no other does."""
    settings = json.dumps(serialization.encode([algorithm, env]), sort_keys=True)
    return _default_path(name, f"seed{seed}-{hashlib.sha256(settings.encode()).hexdigest()[:6]}")


def find_own_run(path: Path, algorithm: Any, env: Any) -> Path | None:
    """The last checkpoint of the run that is there, if there is one and it got that far."""
    if not (path / storage.CONFIG).exists():
        _refuse_unless_empty(path)
        return None
    config = storage.read_config(path)
    stored = config["algorithm"]["$class"].rpartition(":")[2], config["env"]["settings"]["source"]
    other_env = isinstance(stored[1], str) and stored[1] != env.source
    if stored[0] != type(algorithm).__qualname__ or other_env:
        raise UsageError(f"{path} holds another run, of {stored[0]} on {stored[1]}. Choose another --out.")
    return storage.find_checkpoint(path) if any((path / storage.CHECKPOINTS).glob("[!.]*.ckpt")) else None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it ends."""
    lock = filelock.FileLock(path / ".lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            raise UsageError(f"Another process is training in {path}. Stop it, or choose another --out.") from None
        except NotImplementedError:  # some cluster file systems have no locks
            pass
        except OSError as error:
            raise UsageError(f"Cannot write in {path}: {error.strerror}. Choose another --out.") from error
        yield


def _default_path(name: str, suffix: str) -> Path:
    return Path("runs", re.sub(r"[^\w.]+", "-", name).strip("-.").lower()[:60] + f"-{suffix}")


def _refuse_unless_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(not entry.name.startswith(".") for entry in out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Choose another --out.")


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
        raise UsageError(f"Cannot make the run folder {path}: {error.strerror}. Choose another --out.") from error
    stack.enter_context(locked(made))
    if (made / storage.CONFIG).exists():
        raise UsageError(f"Another run has just taken {made}. Choose another --out.")
    return made


def take_metrics(path: Path, resume: Path) -> None:
    """For a run that is continued in a new folder."""
    home = storage.run_folder_of(resume)
    if home is not None and not home.samefile(path) and (home / storage.METRICS).is_file():
        shutil.copyfile(home / storage.METRICS, path / storage.METRICS)


def write_config(path: Path, algorithm: Any, env: Any, engine: Any, resolved: dict[str, Any], origin: Origin) -> None:
    parts = {
        "algorithm": serialization.encode(algorithm),
        "env": serialization.encode(env),
        "engine": serialization.encode(engine),
    }
    parts["engine"]["settings"].update(serialization.encode(resolved))
    recipe, code = origin.path and str(origin.path), {}
    if origin.path is not None:
        code = {storage.RECIPE: origin.text}
    elif (path / storage.CONFIG).is_file():  # resumed, and the first copy stands
        recipe = storage.read_config(path)["recipe"]
    elif serialization.mentions_user_code(parts) or env.registration:
        code = _pickle_user_code(env.registration, algorithm=algorithm, env=env, engine=engine)
    else:
        code = {storage.RECIPE: _recipe_text(parts).encode()}
    versions = {"lightrl": lightrl.__version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in _PACKAGES}
    config = {"format_version": storage.FORMAT_VERSION, **parts, "recipe": recipe, "versions": versions}
    storage.write_json(path / storage.CONFIG, config)  # first, so that whatever a kill leaves is known as a run's
    (path / storage.CHECKPOINTS).mkdir(exist_ok=True)
    for name, content in code.items():
        with storage.replacing(path / name) as draft:
            draft.write_bytes(content)


def _recipe_text(parts: dict[str, Any]) -> str:
    """For a run that had no recipe file, one that repeats it in a new folder."""
    engine = parts["engine"] | {"settings": parts["engine"]["settings"] | {"out": None}}
    body = "".join(
        f"    {name}={serialization.as_source(part)},\n" for name, part in (parts | {"engine": engine}).items()
    )
    modules = {"lightrl", *re.findall(r"\b(numpy(?=\.array\()|lightrl(?:\.[a-z_]+)+(?=\.\w+[(,]))", body)}
    return "".join(f"import {module}\n" for module in sorted(modules)) + f"\nrecipe = lightrl.Recipe(\n{body})\n"


def _pickle_user_code(registration: Any, **parts: Any) -> dict[str, bytes]:
    """Takes the place of the recipe copy for a run started from a script or a notebook."""
    try:
        makers = {name: (type(part), vars(part).get("_given", {})) for name, part in parts.items()}
        pickled = cloudpickle.dumps({"parts": makers, "registration": registration})
    except Exception:  # a callback holding an open file, say: the script itself can still resume the run
        return {}
    return {storage.OBJECTS: pickled}
