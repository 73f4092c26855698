"""Making a run folder, and recording in it what was run."""

import itertools
import platform
import re
import shutil
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle

import lightrl
from lightrl import plain, storage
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
        return Path("runs", re.sub(r"[^\w.]+", "-", name).strip("-.").lower()[:60] + time.strftime("-%Y%m%d-%H%M%S"))
    if (out / storage.CONFIG).exists():
        can_resume = (out / storage.CHECKPOINTS / "last.ckpt").exists()
        otherwise = f"continue it with --resume {out}" if can_resume else "delete it, as it has no checkpoint"
        raise UsageError(f"{out} already holds a run. Choose another --out, or {otherwise}.")
    if out.exists() and (not out.is_dir() or any(not entry.name.startswith(".") for entry in out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Choose another --out.")
    return out


def create(path: Path, *, fresh_name: bool, resume: Path | None) -> Path:
    """Makes the folder. A name that we chose gets a number if another run took it in the same second."""
    try:
        for attempt in itertools.count(1):
            made = path if attempt == 1 else path.with_name(f"{path.name}-{attempt}")
            try:
                (made / storage.CHECKPOINTS).mkdir(parents=True, exist_ok=not fresh_name)
                break
            except FileExistsError:
                if not (made / storage.CHECKPOINTS).is_dir():
                    raise
    except OSError as error:
        raise UsageError(f"Cannot make the run folder {path}: {error.strerror}. Choose another --out.") from error
    home = None if resume is None else storage.run_folder_of(resume)
    if home is not None and not home.samefile(made) and (home / storage.METRICS).is_file():
        shutil.copyfile(home / storage.METRICS, made / storage.METRICS)
    return made


def write_config(path: Path, algorithm: Any, env: Any, engine: Any, resolved: dict[str, Any], origin: Origin) -> None:
    parts = {"algorithm": plain.encode(algorithm), "env": plain.encode(env), "engine": plain.encode(engine)}
    parts["engine"]["settings"].update(plain.encode(resolved))
    recipe = origin.path and str(origin.path)
    if origin.path is not None:
        (path / storage.RECIPE).write_bytes(origin.text)
    elif (path / storage.CONFIG).is_file():  # resumed, and the first copy stands
        recipe = storage.read_config(path)["recipe"]
    elif plain.mentions_user_code(parts) or env.registration:
        _pickle_user_code(path, env.registration, algorithm=algorithm, env=env, engine=engine)
    else:
        (path / storage.RECIPE).write_text(_recipe_text(parts), encoding="utf-8")
    versions = {"lightrl": lightrl.__version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in _PACKAGES}
    config = {"format_version": storage.FORMAT_VERSION, **parts, "recipe": recipe, "versions": versions}
    storage.write_json(path / storage.CONFIG, config)


def _recipe_text(parts: dict[str, Any]) -> str:
    """For a run that had no recipe file, one that repeats it in a new folder."""
    engine = parts["engine"] | {"settings": parts["engine"]["settings"] | {"out": None}}
    body = "".join(f"    {name}={plain.as_source(part)},\n" for name, part in (parts | {"engine": engine}).items())
    modules = {"lightrl", *re.findall(r"\b(numpy(?=\.array\()|lightrl(?:\.[a-z_]+)+(?=\.\w+[(,]))", body)}
    return "".join(f"import {module}\n" for module in sorted(modules)) + f"\nrecipe = lightrl.Recipe(\n{body})\n"


def _pickle_user_code(path: Path, registration: Any, **parts: Any) -> None:
    """Takes the place of the recipe copy for a run started from a script or a notebook."""
    try:
        makers = {name: (type(part), vars(part).get("_given", {})) for name, part in parts.items()}
        pickled = cloudpickle.dumps({"parts": makers, "registration": registration})
    except Exception:  # a callback holding an open file, say: the script itself can still resume the run
        return
    (path / storage.OBJECTS).write_bytes(pickled)
