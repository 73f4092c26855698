"""A report's figures."""

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, product
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lightrl.aliases import Plain
from lightrl.experiments import harlow
from lightrl.experiments.aggregates import Aggregate, baselines_of
from lightrl.experiments.baselines import Baseline
from lightrl.experiments.labels import task_label
from lightrl.experiments.results import Curve, Group, comparable, split
from lightrl.experiments.statistics import Estimate, interquartile_mean
from lightrl.runtime import text
from lightrl.storage.experiment import without_digests

Drawn: TypeAlias = tuple[str, str, Figure]  # a file's name, a caption and the figure
Looks: TypeAlias = Mapping[str, tuple[str, str]]  # by method, its dashes and its colour
_DASHES = ("--", ":", "-.")
_LOOKS = list(product(("-", *_DASHES), TABLEAU_COLORS))
_WIDTH = 5.5  # inches, as a paper's text has
_POINTS = 50
_BAND = "the interquartile mean over seeds, with its 95 % interval"


def draw_all(groups: Sequence[Group], baselines: Sequence[Baseline], aggregate: Aggregate) -> Iterator[Drawn]:
    """Only what is measured alike shares axes. A method has the same colour in every figure."""
    looks = dict(zip(dict.fromkeys(group.label for group in groups), cycle(_LOOKS)))
    if rows := aggregate.results.get("methods"):
        yield "aggregate", f"Normalised scores over tasks: {_BAND}.", _aggregate(rows, looks)
        yield "profiles", "Performance profiles: the share of runs above each score.", _profiles(aggregate, looks)
    evaluated = [group for group in groups if any(run.evaluation for run in group.runs)]
    for name, some in _named("evaluation", split(evaluated, lambda group: tuple(group.scoring.items()))):
        figure = _curves(some, "evaluation", some[0].scoring["task"], looks, baselines_of(some[0], baselines))
        yield name, f"Evaluation {some[0].measure}: {_BAND}.", figure
    trained = [group for group in groups if any(run.training for run in group.runs)]
    for name, some in _named("training", split(trained, lambda group: group.training_task), lambda g: g.training_task):
        yield name, f"Training return: {_BAND}.", _curves(some, "training", some[0].training_task, looks, [])
    for name, some in _named("scores", comparable(groups)):
        yield name, f"Final scores: each seed, and {_BAND}.", _scores(some, looks, baselines_of(some[0], baselines))
    of_harlow = [[group] for group in groups if any(run.has_trials for run in group.runs)]
    for name, (group,) in _named("trial-accuracy", of_harlow, lambda group: group.name):
        runs = group.scored_runs or group.runs
        curves = [curve for run in runs if (curve := harlow.accuracy_by_fifth(run.folder)) is not None]
        if curves:
            finals = [((run.summary or {}).get("evaluation") or {}).get("trial_accuracy") for run in runs]
            figure = harlow.draw(curves, np.mean(finals, 0).tolist() if all(finals) else None)  # type: ignore[arg-type]
            yield name, f"Accuracy by trial: {group.name}.", figure


def _named(
    kind: str, sets: list[list[Group]], subject: Callable[[Group], str] = lambda group: group.scoring["task"]
) -> Iterator[tuple[str, list[Group]]]:
    """File names that LaTeX can include, and that differ in more than case."""
    taken = set()
    for number, some in enumerate(sets, 1):
        name = re.sub(r"[^a-z0-9]+", "-", f"{kind} {task_label(subject(some[0]))}".lower())[:80].strip("-")
        taken.add(name := f"{name}-{number}" if name in taken else name)
        yield name if len(sets) > 1 else kind, some


def band(curves: Sequence[Curve]) -> tuple[np.ndarray, Estimate]:
    """At each of some frame counts, over the runs whose curves span it."""
    runs = [np.array(curve).T for curve in curves]
    grid = np.unique(np.concatenate([run[0] for run in runs]))  # so that the curve passes through what was measured
    start, end = grid[0], grid[-1]
    if len(grid) > _POINTS:
        grid = np.unique(np.linspace(start, end, min(_POINTS, max(run.shape[1] for run in runs))))
    slack = 0.02 * end  # runs of one budget end a batch apart
    values = np.array([np.interp(grid, *_thinned(run)) for run in runs])
    spans = np.array([(run[0, 0] - slack <= grid) & (grid <= run[0, -1] + slack) for run in runs])
    parts = np.full((3, len(grid)), np.nan)
    for present in np.unique(spans[:, spans.any(0)], axis=1).T:
        where = (present == spans.T).all(1)
        parts[:, where] = interquartile_mean(values[present][:, where])
    return grid, Estimate(*parts)


def _thinned(run: np.ndarray) -> np.ndarray:
    """Means of neighbouring rows, so that no row is passed over."""
    return np.array([part.mean(1) for part in np.array_split(run, min(_POINTS, run.shape[1]), axis=1)]).T


def _curves(groups: Sequence[Group], kind: str, task: str, looks: Looks, baselines: Sequence[Baseline]) -> Figure:
    figure, axes = _blank()
    lines, names, drawn = [], [], [each.score for each in baselines]
    for group, name in zip(groups, _legend(groups), strict=True):
        if curves := [curve for run in group.runs if (curve := getattr(run, kind))]:
            (frames, estimate), (dashes, colour) = band(curves), looks[group.label]
            lines += axes.plot(frames, estimate.value, color=colour, linestyle=dashes, marker="o" * (len(frames) == 1))
            axes.fill_between(frames, estimate.low, estimate.high, color=colour, alpha=0.2, linewidth=0)
            names.append(f"{_label(name, 40)} (n = {len(curves)})")
            drawn += [value for curve in curves for _, value in curve]
    for each, dashes in zip(baselines, cycle(_DASHES)):
        lines.append(axes.axhline(each.score, color="0.3", linewidth=1, linestyle=dashes))
        names.append(_label(each.name, 40))
    if reach := np.ptp(drawn):  # the band of two seeds would flatten every curve
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, min(drawn) - reach / 2), min(high, max(drawn) + reach / 2))
    measure = groups[0].measure if kind == "evaluation" else "return"
    axes.set(xlabel="Frames", ylabel=f"{kind.capitalize()} {measure}", title=_label(task_label(task), 60))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _with_legend(figure, lines, names)


def _scores(groups: Sequence[Group], looks: Looks, baselines: Sequence[Baseline]) -> Figure:
    figure, axes = _blank()
    for row, group in enumerate(groups):
        _bar(axes, row, *interquartile_mean(group.scores), looks[group.label][1])
        axes.plot(group.scores, [row] * len(group.scores), "o", color=looks[group.label][1], markersize=3)
    for row, each in enumerate(baselines, len(groups)):
        _bar(axes, row, each.score, each.score, each.score, "k")
    _name_rows(axes, [*_legend(groups), *(each.name for each in baselines)])
    title = f"{task_label(groups[0].scoring['task'])}, after {text.count(groups[0].frames)} frames"
    axes.set(xlabel=f"Final {groups[0].measure}", title=_label(title, 40))
    return figure


def _aggregate(rows: Sequence[Plain], looks: Looks) -> Figure:
    figure, axes = _blank()
    for place, row in enumerate(rows):
        _bar(axes, place, row["iqm"], row["low"], row["high"], looks[row["method"]][1])
    _name_rows(axes, [row["method"] for row in rows])
    axes.set(xlabel="Normalised score", title=f"Interquartile mean over {text.plural(rows[0]['tasks'], 'task')}")
    return figure


def _profiles(aggregate: Aggregate, looks: Looks) -> Figure:
    figure, axes = _blank()
    levels = np.unique(np.concatenate([each for scores in aggregate.scores.values() for each in scores]))
    levels, lines = np.array([min(levels[0], 0) - 0.02, *levels, max(levels[-1], 1) + 0.02]), []
    for label, scores in aggregate.scores.items():
        shares = np.mean([(each > levels[:, None]).mean(1) for each in scores], 0)
        lines += axes.step(levels, shares, where="post", linestyle=looks[label][0], color=looks[label][1])
    axes.set(xlabel="Normalised score", ylabel="Share of runs above it", title="Performance profiles")
    return _with_legend(figure, lines, [_label(label, 40) for label in aggregate.scores])


def _blank() -> tuple[Figure, Axes]:
    figure = Figure(dpi=130)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _lay_out(figure: Any, *, left: float, inside: float, below: float) -> None:
    """In inches. Matplotlib's own layout would take most of a large report's time."""
    height = below + inside + 0.45
    figure.set_size_inches(_WIDTH, height)
    figure.subplots_adjust(left / _WIDTH, below / height, 0.97, (below + inside) / height)


def _with_legend(figure: Figure, lines: list[Any], names: list[str]) -> Figure:
    columns = max(min(len(names), 66 // (max(map(len, names)) + 7)), 1)
    rows = -(-len(names) // columns) + sum(name.count("\n") for name in names)
    _lay_out(figure, left=0.95, inside=2.3, below=0.6 + 0.19 * rows)
    figure.legend(lines, names, loc="lower center", ncols=columns, frameon=False)
    return figure


def _bar(axes: Axes, row: int, value: Any, low: Any, high: Any, colour: str) -> None:
    axes.plot([low, high], [row, row], color=colour, alpha=0.35, linewidth=12, solid_capstyle="butt")
    axes.plot(value, row, "k|", markersize=16)


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [_label(name, 24) for name in names])
    _lay_out(axes.figure, left=0.4 + 0.085 * min(max(map(len, names)), 24), inside=0.35 * len(names), below=0.5)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _legend(groups: Sequence[Group]) -> list[str]:
    labels = [group.label for group in groups]
    return [group.name if labels.count(group.label) > 1 else group.label for group in groups]


def _label(words: str, width: int) -> str:
    return textwrap.fill(text.printable(without_digests(words)), width, max_lines=2, placeholder="...")
