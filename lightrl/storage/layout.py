"""The files of a run folder, and finding and reading those that say what the run is."""

import json
import os
from pathlib import Path

from lightrl.aliases import Plain
from lightrl.errors import UsageError, option, suggest
from lightrl.storage.later_settings import add_later_settings

FORMAT_VERSION = 3
CONFIG, METRICS, SUMMARY, CHECKPOINTS = "config.json", "metrics.csv", "summary.json", "checkpoints"
RECIPE, OBJECTS, JOURNAL = "recipe.py", "objects.pkl", ".metrics.jsonl"
LAST, BEST = "last.ckpt", "best.ckpt"


def find_checkpoint(run: str | os.PathLike[str]) -> Path:
    """The file itself, or a run folder's last checkpoint."""
    path = Path(run).expanduser()
    if path.is_file():
        return path
    if not path.exists():
        neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(str(path), neighbours) if neighbours else "Give a run folder or a .ckpt file."
        raise UsageError(f"There is no run at {path}. {hint}")
    last = path / CHECKPOINTS / LAST
    if last.is_file() or any(last.parent.glob("[!.]*.ckpt")):  # a missing one gives way to another
        return last
    if (path / CONFIG).is_file():
        raise UsageError(
            f"The run in {path} has no checkpoint: it has not reached its first, or ended before it. To start it "
            f"again there, repeat it with {option('resume', 'auto')}."
        )
    runs = [str(config.parent) for config in path.glob(f"*/{CONFIG}")]
    raise UsageError(f"{path} is not a run folder: it has no {CONFIG}. {suggest('', runs) if runs else ''}".strip())


def run_folder_of(checkpoint: Path) -> Path | None:
    folder = Path(os.path.normpath(checkpoint.parent / os.pardir))
    return folder if (folder / CONFIG).is_file() else None


def relocated(path: Path, folder: Path, config: Plain) -> Path:
    """Where a path of the run's project is now, if the project has been moved or copied along with the run."""
    folder = folder.resolve()
    if "folder" in config:
        if path.anchor != Path(config["folder"]).anchor:
            return path
        candidates = [Path(os.path.normpath(folder / os.path.relpath(path, config["folder"])))]
    else:  # format 1 did not say where the run was
        tails = [Path(*path.parts[start:]) for start in range(1, len(path.parts))]
        candidates = [path, *(above / tail for tail in tails for above in folder.parents)]
    return next((each for each in candidates if each.exists()), path)


def read_config(folder: Path) -> Plain:
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
    check_version(config, path)
    add_later_settings(config)
    return config


def read_summary(folder: Path) -> Plain | None:
    try:
        return json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None


def check_version(stored: object, path: Path) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} was not written by lightrl: it has no format_version.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {version}, and this lightrl reads up to {FORMAT_VERSION}. Upgrade lightrl."
        )
