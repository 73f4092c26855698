"""Reading run folders for a report, and grouping the seeds of each setting. Only JSON and CSV files are opened."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightrl import storage
from lightrl.engine.metrics import read_rows
from lightrl.errors import UsageError

Curve = list[tuple[float, float]]  # frames and values
_SCORES = {"eval/return_mean": ("return", 1), "eval/elbo": ("ELBO", 1), "eval/cost": ("negative cost", -1)}
_SAME_LEARNING = (
    *("seed", "out", "console", "callbacks", "loggers", "tensorboard", "wandb", "log_every", "checkpoint_every"),
    *("accelerator", "worker_devices", "backend", "ray_address", "worker_timeout", "max_restarts", "threads"),
    *("evaluators", "evaluator_devices"),
)


def evaluations(rows: Sequence[dict[str, float]]) -> Curve:
    """Scores, for which higher is better."""
    found = ((row["frames"], sign * row[key]) for row in rows for key, (_, sign) in _SCORES.items() if key in row)
    return [point for point in found if math.isfinite(point[1])]


def finished_summary(folder: Path) -> dict[str, Any] | None:
    """None unless the run ended of its own accord, and has not gone on since."""
    try:
        summary = json.loads((folder / storage.SUMMARY).read_bytes())
        budget = storage.read_config(folder)["engine"]["settings"]["frames"]
    except (OSError, ValueError):
        return None
    return summary if summary["status"] != "interrupted" and summary["budget"] == budget else None


def settings_of(config: dict[str, Any]) -> dict[str, str]:
    """As text, by their names in `--set`. Those that only say where and how loudly it ran are left out."""
    found = {"algorithm": config["algorithm"]["$class"].rpartition(":")[2]}
    for part in ("algorithm", "env", "engine"):
        settings = config[part]["settings"].items()
        found |= {
            f"{part}.{key}": _text(each) for key, each in settings if part != "engine" or key not in _SAME_LEARNING
        }
    return found


def _text(plain: Any) -> str:
    if isinstance(plain, list):
        return f"({', '.join(map(_text, plain))})"
    if isinstance(plain, dict) and "$class" in plain:
        inner = ", ".join(f"{key}={_text(each)}" for key, each in plain["settings"].items())
        return f"{plain['$class'].rpartition(':')[2]}({inner})"
    if isinstance(plain, dict) and (marked := [key for key in plain if key.startswith("$")]):
        return _text(plain[marked[0]])
    return str(int(plain) if isinstance(plain, float) and plain.is_integer() and abs(plain) < 1e15 else plain)


class Result:
    """One run. Its `score` is its latest evaluation, or if it has none its latest training return."""

    def __init__(self, folder: Path) -> None:
        config, rows = storage.read_config(folder), read_rows(folder / storage.METRICS)
        self.folder, self.seed, self.settings = folder, config["engine"]["settings"]["seed"], settings_of(config)
        self.summary, self.frames = finished_summary(folder), rows[-1]["frames"] if rows else 0
        self.evaluation = evaluations(rows)
        self.training = [(row["frames"], row[key]) for row in rows if (key := "train/return_mean") in row]
        self.measure = next(
            (name for key, (name, _) in _SCORES.items() if any(key in row for row in rows)), "training return"
        )
        curve = self.evaluation or self.training
        self.score = curve[-1][1] if curve else None
        if not self.evaluation and self.summary and self.summary["train_return"] is not None:
            self.score = self.summary["train_return"]  # over more episodes than a row has


@dataclass
class Group:
    """The runs of one setting."""

    name: str
    runs: list[Result]

    @property
    def settings(self) -> dict[str, str]:
        return self.runs[0].settings

    @property
    def measure(self) -> str:
        return next((run.measure for run in self.runs if run.evaluation), "training return")

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs if run.score is not None and run.measure == self.measure]

    @property
    def task(self) -> tuple[Any, ...]:
        """Scores compare only within one."""
        return self.measure, *(each for each in self.settings.items() if each[0].startswith("env."))


def read_groups(folders: Sequence[Path]) -> tuple[list[Group], list[str]]:
    """The groups, and a note on each run that was left out."""
    by_settings: dict[Any, dict[int, Result]] = defaultdict(dict)
    notes = []
    for folder in dict.fromkeys(run.resolve() for each in folders for run in _find_runs(each)):
        try:
            run = Result(folder)
        except (ValueError, KeyError, TypeError, OSError) as error:
            notes.append(f"{folder} cannot be read, and is left out ({type(error).__name__}: {error}).")
            continue
        seeds = by_settings[tuple(sorted(run.settings.items()))]
        if twin := seeds.get(run.seed):  # counting both would narrow the interval for nothing
            twin, run = sorted((twin, run), key=lambda each: each.frames)
            notes.append(f"{twin.folder} is left out, since {run.folder} has the same settings and seed.")
        seeds[run.seed] = run
    if not by_settings:
        raise UsageError(" ".join([f"There is no run in {', '.join(map(str, folders))}.", *notes]))
    groups = [Group("", [seeds[seed] for seed in sorted(seeds)]) for seeds in by_settings.values()]
    for number, group in enumerate(groups):
        name = _name(group, differing(groups))
        group.name = f"{name} ({number + 1})" if any(name == other.name for other in groups) else name
    return groups, notes


def differing(groups: Sequence[Group]) -> list[str]:
    names = dict.fromkeys(name for group in groups for name in group.settings)
    return [name for name in names if len({group.settings.get(name) for group in groups}) > 1]


def _name(group: Group, keys: list[str]) -> str:
    """The user's own folder name where that belongs to this group alone, as in a sweep."""
    folders = [run.folder for run in group.runs]
    if len({each.parent for each in folders}) == 1 and all(run.folder.name == str(run.seed) for run in group.runs):
        return folders[0].parent.name
    if len(folders) == 1:
        return folders[0].name
    if not 0 < len(keys) <= 3:
        return f"{group.settings['algorithm']} on {group.settings.get('env.source')}"
    return ", ".join(f"{key.rpartition('.')[2]}={group.settings.get(key)}" for key in keys)


def _find_runs(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Give run folders, or folders that hold them.")
    for place, inside, files in os.walk(folder):
        is_run = storage.CONFIG in files and (storage.CHECKPOINTS in inside or storage.METRICS in files)
        inside[:] = [] if is_run else sorted(name for name in inside if not name.startswith("."))
        if is_run:
            yield Path(place)
