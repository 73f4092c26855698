"""Comparing methods over several tasks, on scores that are normalised for each (Agarwal et al. 2021)."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np

from lightrl.aliases import Plain
from lightrl.errors import UsageError, option, suggest
from lightrl.experiments import baselines
from lightrl.experiments.baselines import Baseline
from lightrl.experiments.labels import task_label
from lightrl.experiments.results import Group, comparable, differing
from lightrl.experiments.statistics import improvement_over_tasks, interquartile_mean, iqm_over_tasks
from lightrl.storage import layout

MOST_PAIRS = 28  # beyond eight settings, only the best is compared with each


@dataclass(eq=False)
class Task:
    """The finished settings that are scored alike, and the scores that count as 0 and 1."""

    name: str
    groups: list[Group]
    baselines: list[Baseline]
    low: float = math.nan
    high: float = math.nan
    low_is: str = ""

    def normalized(self, scores: Sequence[float] | float) -> np.ndarray:
        return (np.asarray(scores) - self.low) / (self.high - self.low)

    def group_of(self, label: str) -> Group | None:
        return next((group for group in self.groups if group.label == label), None)


def tasks_of(groups: Sequence[Group], scored: Sequence[Baseline]) -> list[Task]:
    tasks: list[Task] = []
    for rivals in comparable(groups):
        name = task_label(rivals[0].scoring["task"])
        name += f" ({len(tasks) + 1})" if any(name == task.name for task in tasks) else ""
        tasks.append(Task(name, rivals, baselines_of(rivals[0], scored)))
    return tasks


def baselines_of(group: Group, scored: Sequence[Baseline]) -> list[Baseline]:
    return [each for each in scored if each.scoring.items() <= group.scoring.items()]


def read_references(path: Path) -> dict[str, tuple[float, float]]:
    form = "It needs the columns task, low and high between commas, as UTF-8, with points for decimals."
    try:
        lines = csv.reader(io.StringIO(path.read_text("utf-8-sig")), skipinitialspace=True)
        head, *rows = ([cell.strip() for cell in line] for line in lines if any(map(str.strip, line)))
        places = [[name.lower() for name in head].index(name) for name in ("task", "low", "high")]
        found = {task_label(row[places[0]]): (float(row[places[1]]), float(row[places[2]])) for row in rows}
        if len(found) < len(rows) or any(any(row[len(head) :]) for row in rows):
            raise ValueError("a task comes twice, or a row has too many cells")
    except (OSError, ValueError, IndexError, csv.Error) as error:
        raise UsageError(f"Cannot read the references in {path} ({error}). {form}") from error
    for name, (low, high) in found.items():
        if not -math.inf < low < high < math.inf:
            raise UsageError(f"In {path}, {name} needs a finite low that is below its high, got {low} and {high}.")
    return found


class Aggregate:
    """Attributes:
    tasks: those that count, which every method has finished.
    scores: by method, its normalised scores on each of them.
    """

    def __init__(self, tasks: Sequence[Task], references: dict[str, tuple[float, float]] | None) -> None:
        self.notes: list[str] = []
        alike: dict[object, Task] = {}  # one budget of each task, with the most methods
        for task in sorted(tasks, key=lambda task: (len(task.groups), task.groups[0].frames)):
            alike[task.groups[0].scoring["task"]] = task
        labels = list(dict.fromkeys(group.label for task in tasks for group in task.groups))
        shared = [task for task in tasks if task in alike.values() and all(map(task.group_of, labels))]
        self.tasks = [task for task in shared if self._scale(task, references)] if len(shared) > 1 or references else []
        if len(alike) > 1 and (lacking := [task.name for task in tasks if task not in shared]):
            self.notes.append(
                f"Not every method has finished {'; '.join(lacking)} at one budget, so that is in no score over tasks."
            )
        if guessed := "; ".join(task.name for task in self.tasks if task.low_is == "the first episodes"):
            remedy = "For random play itself, run `lightrl eval random --env ENV --out DIR`."
            self.notes.append(f"The first episodes of training stand for random play on {guessed}. {remedy}")
        self.scores: dict[str, list[np.ndarray]] = {}
        for label in labels if self.tasks else ():
            own = [group for task in self.tasks for group in task.groups if group.label == label]
            self.scores[label] = [task.normalized(group.scores) for task, group in zip(self.tasks, own, strict=True)]
            if len({len(each) for each in self.scores[label]}) > 1:
                self.notes.append(f"{label} has more seeds on some tasks. Its IQM over tasks takes as many from each.")
            settings = [{key: each for key, each in g.settings.items() if key.startswith("algorithm.")} for g in own]
            if tuned := differing(settings):
                self.notes.append(f"{label} counts as one method, though it differs by task in: {', '.join(tuned)}.")

    def _scale(self, task: Task, references: dict[str, tuple[float, float]] | None) -> bool:
        """Returns whether the task has a scale."""
        if references is not None:
            if task.name not in references:
                raise UsageError(f"The references lack the task {task.name!r}. {suggest(task.name, references)}")
            (task.low, task.high), task.low_is = references[task.name], "the reference"
            return True
        task.low, task.low_is = _random_play(task)
        task.high = max(float(interquartile_mean(group.scores).value) for group in task.groups)
        if not task.high > task.low:
            reason = "there is no score of random play" if math.isnan(task.low) else "no setting beats random play"
            self.notes.append(f"{task.name} is in no score over tasks, since {reason}. Give {option('references')}.")
        return task.high > task.low

    @cached_property
    def results(self) -> Plain:
        """Empty if there is nothing to aggregate."""
        methods = sorted((self._row(label, scores) for label, scores in self.scores.items()), key=lambda r: -r["iqm"])
        ranked = [row["method"] for row in methods]
        pairs = list(combinations(ranked, 2))
        compared = []
        for ours, theirs in pairs if len(pairs) <= MOST_PAIRS else pairs[: len(ranked) - 1]:
            estimate = map(float, improvement_over_tasks(self.scores[ours], self.scores[theirs]))
            compared.append(
                {"method": ours, "against": theirs, **dict(zip(("probability", "low", "high"), estimate, strict=True))}
            )
        scales = [{"task": task.name, "low": task.low, "high": task.high, "low_is": task.low_is} for task in self.tasks]
        return {"methods": methods, "comparisons": compared, "tasks": scales} if methods else {}

    def _row(self, label: str, scores: list[np.ndarray]) -> Plain:
        seeds = min(map(len, scores))
        estimate = iqm_over_tasks(np.stack([each[:seeds] for each in scores], 1))
        return {
            "method": label,
            "tasks": len(scores),
            "seeds": seeds,
            **dict(zip(("iqm", "low", "high"), map(float, estimate), strict=True)),
            "mean": statistics.fmean(each.mean() for each in scores),
            "median": float(np.median([each.mean() for each in scores])),
            "optimality_gap": 1 - statistics.fmean(each.clip(max=1).mean() for each in scores),
            "worst": float(min(each.min() for each in scores)),
        }


def _random_play(task: Task) -> tuple[float, str]:
    """Its score, and where that is from."""
    first = task.groups[0]
    if stored := [each for each in task.baselines if each.name == baselines.RANDOM]:
        return stored[0].score, "random play"
    if first.measure == "wins less losses":
        return 0.0, "an even match"
    is_return = first.measure.endswith("return")
    if is_return and (played := baselines.play_at_random(layout.read_config(first.runs[0].folder))) is not None:
        return played, "random play"
    runs = [run for group in task.groups if group.training_task == first.scoring["task"] for run in group.runs]
    starts = [run.training[0][1] for run in runs if run.training and run.settings["engine.init_from"] == "None"]
    return (statistics.fmean(starts), "the first episodes") if starts and is_return else (math.nan, "")
