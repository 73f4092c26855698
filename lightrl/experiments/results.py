"""Reading run folders for a report, and grouping the seeds of each setting. Only JSON and CSV files are opened."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightrl.aliases import Plain
from lightrl.config import serialization
from lightrl.diagnosis import findings_in
from lightrl.errors import UsageError
from lightrl.storage import layout
from lightrl.storage.experiment import ENGINE_SETTINGS, Experiment, describe_eval_env, task_as_text
from lightrl.storage.metrics_file import read_metrics

Curve = list[tuple[float, float]]  # frames and values
_SCORES = {  # a run is scored by the first that it has
    "eval/wins_less_losses": ("wins less losses", 1),
    "eval/return_mean": ("return", 1),
    "eval/elbo": ("ELBO", 1),
    "eval/cost": ("negative cost", -1),
    "eval/action_error": ("negative action error", -1),
}
_TRAINING = "training return"
# Beside the task, these say what an evaluation's score means.
EVALUATION_SETTINGS = (
    *("engine.eval_episodes", "engine.eval_max_steps", "engine.eval_epsilon"),
    *("algorithm.eval_opponent", "algorithm.sides", "algorithm.likelihood"),
)


def evaluations(rows: Sequence[dict[str, float]]) -> Curve:
    """Scores, for which higher is better."""
    scored = [key for key in _SCORES if any(key in row for row in rows)][:1]
    found = ((row["frames"], _SCORES[key][1] * row[key]) for row in rows for key in scored if key in row)
    return [point for point in found if math.isfinite(point[1])]


def finished_summary(folder: Path) -> Plain | None:
    """None unless the run ended of its own accord, and has not gone on since."""
    if (summary := layout.read_summary(folder)) is None:
        return None
    budget = layout.read_config(folder)["engine"]["settings"]["frames"]
    return summary if summary["status"] != "interrupted" and summary["budget"] == budget else None


def settings_of(experiment: Experiment, config: Plain) -> dict[str, str]:
    """As text, by their names in `--set`. Those that only say where and how loudly it ran are left out."""
    found, values = {}, experiment.values.items()
    for name, value in values:
        if name != "env" and name.count(".") <= 1:
            inner = [f"{key.removeprefix(f'{name}.')}={each}" for key, each in values if key.startswith(f"{name}.")]
            found[name] = f"{value}({', '.join(inner)})" if inner and "." in name else value
    for name in ENGINE_SETTINGS:
        found[f"engine.{name}"] = serialization.as_text(config["engine"]["settings"].get(name))
    found["engine.eval_env"] = task_as_text(describe_eval_env(config, with_code=experiment.knows_code))
    return found | ({"changed at": ", ".join(map(str, experiment.changed_at))} if experiment.changed_at else {})


class Result:
    """One run. Its `score` is its latest evaluation, or if it has none its latest training return."""

    def __init__(self, folder: Path) -> None:
        config, rows = layout.read_config(folder), read_metrics(folder)
        self.folder, self.seed = folder, config["engine"]["settings"]["seed"]
        self.experiment = Experiment.in_config(config)
        self.settings = settings_of(self.experiment, config)
        self.without_code = settings_of(Experiment.stored(None, config["algorithm"], config["env"]), config)
        self.has_nameless_code = _is_nameless(str([config["algorithm"], config["env"]]))
        self.knows_eval_env = bool(config.get("eval_env")) or not describe_eval_env(config)
        self.summary, self.frames = finished_summary(folder), rows[-1]["frames"] if rows else 0
        if self.summary and self.summary.get("frames", 0) > self.frames and not self.experiment.knows_code:
            raise UsageError(f"{folder / layout.METRICS} is missing, or has lost its last rows")
        self.evaluation = evaluations(rows)
        self.findings = findings_in(rows, config, self.summary or {})
        self.has_trials = any("train/trial_accuracy_1" in row for row in rows)
        returns = ((row["frames"], row.get("train/return_mean", math.nan)) for row in rows)
        self.training = [point for point in returns if math.isfinite(point[1])]
        self.measure = next((name for key, (name, _) in _SCORES.items() if any(key in row for row in rows)), _TRAINING)
        self.curve = self.evaluation or self.training
        self.score = self.curve[-1][1] if self.curve else None
        if not self.evaluation and self.summary and self.summary["train_return"] is not None:
            self.score = self.summary["train_return"]  # over more episodes than a row has
        if self.evaluation:
            end = self.summary.get("frames", 0) if self.summary else config["engine"]["settings"]["frames"]
            self.is_finished = self.evaluation[-1][0] >= (math.inf if end is None else end)
        else:
            self.is_finished = self.summary is not None


def _is_nameless(encoded: str) -> bool:
    return any(mark in encoded for mark in ("<lambda>", "<locals>", "$opaque", "an instance of "))


@dataclass(eq=False)
class Group:
    """The runs of one setting. Its `label` names its method, which it shares with groups on other tasks."""

    name: str
    runs: list[Result]
    label: str = ""

    @property
    def settings(self) -> dict[str, str]:
        return self.runs[0].settings

    @property
    def measure(self) -> str:
        return next((run.measure for run in self.runs if run.evaluation), _TRAINING)

    @property
    def scored_runs(self) -> list[Result]:
        """Those that have finished, or until one has, all that have a score."""
        scored = [run for run in self.runs if run.score is not None and run.measure == self.measure]
        return [run for run in scored if run.is_finished] or scored

    @property
    def is_finished(self) -> bool:
        return any(run.is_finished for run in self.scored_runs)

    @property
    def frames(self) -> float:
        """Where the scores were taken."""
        ends = [run.frames if run.is_finished else run.curve[-1][0] for run in self.scored_runs]
        return min(ends or [run.frames for run in self.runs])

    @property
    def scores(self) -> list[float]:
        """All are after the same amount of training."""
        if self.is_finished:
            return [run.score for run in self.scored_runs if run.score is not None]
        frames = self.frames
        return [float(np.interp(frames, *np.transpose(run.curve))) for run in self.scored_runs]

    @property
    def training_task(self) -> str:
        return task_as_text(self.settings)

    @property
    def scoring(self) -> dict[str, str]:
        """What its scores are of."""
        if self.measure == _TRAINING:
            return {"measure": self.measure, "task": self.training_task}
        task = self.settings["engine.eval_env"]
        found = {"measure": self.measure, "task": self.training_task if task == "None" else task}
        return found | {name: self.settings.get(name, "None") for name in EVALUATION_SETTINGS}

    @property
    def conditions(self) -> dict[str, str]:
        """Scores compare only where these are the same."""
        return self.scoring | {"engine.frames": self.settings["engine.frames"]}


def split(groups: Iterable[Group], key: Callable[[Group], Hashable]) -> list[list[Group]]:
    alike = defaultdict(list)
    for group in groups:
        alike[key(group)].append(group)
    return list(alike.values())


def comparable(groups: Iterable[Group]) -> list[list[Group]]:
    """The finished ones, in sets that share a budget and an evaluation."""
    return split((group for group in groups if group.is_finished), lambda group: tuple(group.conditions.items()))


def read_groups(folders: Sequence[Path]) -> tuple[list[Group], list[str]]:
    """The groups, and a note on each run that was left out."""
    by_settings: dict[Hashable, dict[int, Result]] = defaultdict(dict)
    runs, notes = [], []
    for folder in dict.fromkeys(run.resolve() for each in folders for run in _find_runs(each)):
        try:
            runs.append(Result(folder))
        except (ValueError, KeyError, TypeError, OSError) as error:
            cause = str(error).rstrip(".") if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            notes.append(f"{folder} cannot be read, and is left out ({cause}).")
    _name_same_data_alike(runs)
    _place_older_eval_envs(runs)
    notes += _place_older_runs(runs)
    for run in runs:
        seeds = by_settings[tuple(sorted(run.settings.items()))]
        if twin := seeds.get(run.seed):  # counting both would narrow the interval for nothing
            twin, run = sorted((twin, run), key=lambda each: each.frames)
            notes.append(f"{twin.folder} is left out, since {run.folder} has the same settings and seed.")
        seeds[run.seed] = run
    if not by_settings:
        raise UsageError(" ".join([f"There is no run in {', '.join(map(str, folders))}.", *notes]))
    groups = [Group("", [seeds[seed] for seed in sorted(seeds)]) for seeds in by_settings.values()]
    keys = differing([group.settings for group in groups])
    names = [_name(group, groups, keys) for group in groups]
    for number, (group, name) in enumerate(zip(groups, names, strict=True)):
        if names.count(name) > 1 and (setting := _sweep_folder(group)):
            name = f"{setting.parent.name}/{name}"
        group.name = f"{name} ({number + 1})" if any(name == other.name for other in groups) else name
    return groups, notes


def _name_same_data_alike(runs: list[Result]) -> None:
    names: dict[tuple[str, str], str] = {}
    for run in runs:
        for setting, digest in run.experiment.contents.items():
            if setting in run.settings:
                run.settings[setting] = names.setdefault((setting, digest), run.settings[setting])


def _place_older_eval_envs(runs: list[Result]) -> None:
    """Before format 3 an `eval_env` was known only by its name, which says nothing of a lambda or a partial."""
    name, known = "engine.eval_env", defaultdict(set)
    for run in runs:
        if run.knows_eval_env:
            known[run.without_code[name]].add(run.settings[name])
    for run in runs:
        if not run.knows_eval_env and _is_nameless(run.settings[name]):
            run.settings[name] += f" in {run.folder.parent}"
        elif not run.knows_eval_env and len(alike := known[run.without_code[name]]) == 1:
            (run.settings[name],) = alike


def _place_older_runs(runs: list[Result]) -> list[str]:
    """They lack later settings, and in format 1 the digests of their code. Returns what the user should be told."""
    notes, distinct = [], list({str(run.settings): run for run in runs}.values())
    for run in runs:
        if run.experiment.knows_code:
            run.settings = next((each.settings for each in distinct if _has_later_settings(each, run)), run.settings)
            continue
        if run.has_nameless_code:
            run.settings["stored in"] = str(run.folder.parent)
            notes = [
                "lightrl 0.1.0 did not record what a lambda or a partial holds. Its runs with one are pooled by folder."
            ]
            continue
        alike = [each.settings for each in runs if each.experiment.knows_code and _adds_only_defaults(each, run)]
        if alike and all(each == alike[0] for each in alike) and "changed at" not in alike[0]:
            run.settings = alike[0]
    return notes


def _has_later_settings(newer: Result, older: Result) -> bool:
    ours, theirs = older.settings, newer.settings
    return ours.items() < theirs.items() and theirs.keys() - ours.keys() <= newer.experiment.defaults


def _adds_only_defaults(newer: Result, older: Result) -> bool:
    added = newer.without_code.keys() - older.without_code.keys()
    return older.without_code.items() <= newer.without_code.items() and added <= newer.experiment.defaults


def differing(settings: Sequence[dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({each.get(name) for each in settings}) > 1]


def _sweep_folder(group: Group) -> Path | None:
    """The folder that holds this group's runs, if they are named by their seeds as in a sweep."""
    parents = {run.folder.parent for run in group.runs}
    return parents.pop() if len(parents) == 1 and all(run.folder.name == str(run.seed) for run in group.runs) else None


def _name(group: Group, groups: list[Group], keys: list[str]) -> str:
    """The user's own folder name where that belongs to this group alone."""
    folder = _sweep_folder(group)
    if folder is None and len(group.runs) == 1:
        return group.runs[0].folder.name
    if folder is not None and folder.name != "default":  # as a sweep with no grid and no recipe names it
        return folder.name
    others = [each.runs[0].folder for each in groups if each is not group]
    if folder is not None and not any(each.is_relative_to(folder.parent) for each in others):
        return folder.parent.name
    if not 0 < len(keys) <= 3:
        return f"{group.settings['algorithm']} on {group.settings.get('env.source')}"
    return ", ".join(f"{key.rpartition('.')[2]}={group.settings.get(key)}" for key in keys)


def _find_runs(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Give run folders, or folders that hold them.")
    for place, inside, files in os.walk(folder):
        is_run = layout.CONFIG in files and (layout.CHECKPOINTS in inside or layout.METRICS in files)
        inside[:] = [] if is_run else sorted(name for name in inside if not name.startswith("."))
        if is_run:
            yield Path(place)
