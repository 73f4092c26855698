"""A report's figures."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lightrl.experiments import harlow
from lightrl.experiments.results import Curve, Group, comparable, split
from lightrl.experiments.statistics import Estimate, interquartile_mean
from lightrl.runtime import text
from lightrl.storage.experiment import without_digests

_POINTS = 50
_BAND = "the interquartile mean over seeds, with its 95 % interval"


def draw_all(groups: Sequence[Group]) -> Iterator[tuple[str, str, Figure]]:
    """Each with a file name and a caption. Only what is measured alike shares axes."""
    evaluated = [group for group in groups if any(run.evaluation for run in group.runs)]
    for name, some in _numbered("evaluation", split(evaluated, lambda group: tuple(group.scoring.items()))):
        caption = f"Evaluation {some[0].measure}: {_BAND}."
        yield name, caption, _curves(some, "evaluation", some[0].measure, some[0].scoring["task"])
    trained = [group for group in groups if any(run.training for run in group.runs)]
    for name, some in _numbered("training", split(trained, lambda group: group.training_task)):
        yield name, f"Training return: {_BAND}.", _curves(some, "training", "return", some[0].training_task)
    for name, some in _numbered("scores", comparable(groups)):
        yield name, "Final scores: each seed, and their interquartile mean.", _scores(some)
    for name, (group,) in _numbered("trial-accuracy", [[group] for group in groups]):
        runs = group.scored_runs or group.runs
        curves = [curve for run in runs if (curve := harlow.accuracy_by_fifth(run.folder)) is not None]
        if curves:
            finals = [((run.summary or {}).get("evaluation") or {}).get("trial_accuracy") for run in runs]
            figure = harlow.draw(curves, np.mean(finals, 0).tolist() if all(finals) else None)  # type: ignore[arg-type]
            yield name, f"Accuracy by trial: {group.name}.", figure


def _numbered(name: str, sets: list[list[Group]]) -> list[tuple[str, list[Group]]]:
    return [(f"{name}-{number}" if len(sets) > 1 else name, some) for number, some in enumerate(sets, 1)]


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


def _curves(groups: Sequence[Group], kind: str, measure: str, title: str) -> Figure:
    figure = Figure(figsize=(7.2, 3.8 + 0.12 * len(groups)), dpi=130, layout="constrained")
    axes, lines, names, drawn = figure.subplots(), [], [], []
    for number, (group, colour) in enumerate(zip(groups, cycle(TABLEAU_COLORS))):
        if curves := [curve for run in group.runs if (curve := getattr(run, kind))]:
            frames, estimate = band(curves)
            dashes, marker = ("-", "--", ":")[number // 10 % 3], "o" if len(frames) == 1 else ""
            lines += axes.plot(frames, estimate.value, color=colour, linestyle=dashes, marker=marker)
            axes.fill_between(frames, estimate.low, estimate.high, color=colour, alpha=0.2, linewidth=0)
            names.append(f"{_label(group.name, 40)} (n = {len(curves)})")
            drawn += [value for curve in curves for _, value in curve]
    if reach := np.ptp(drawn):  # the band of two seeds would flatten every curve
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, min(drawn) - reach / 2), min(high, max(drawn) + reach / 2))
    axes.set(xlabel="Frames", ylabel=f"{kind.capitalize()} {measure}", title=_label(title, 70))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    key = _BAND.capitalize()
    figure.legend(lines, names, title=key, loc="outside lower center", ncols=min(len(lines), 2), frameon=False)
    return figure


def _scores(groups: Sequence[Group]) -> Figure:
    figure = Figure(figsize=(7.2, 1.3 + 0.45 * len(groups)), dpi=130, layout="constrained")
    axes = figure.subplots()
    for row, (group, colour) in enumerate(zip(groups, cycle(TABLEAU_COLORS))):
        estimate = interquartile_mean(group.scores)
        interval = [estimate.low, estimate.high]
        axes.plot(interval, [row, row], color=colour, alpha=0.35, linewidth=14, solid_capstyle="butt")
        axes.plot(group.scores, [row] * len(group.scores), "o", color=colour, markersize=3)
        axes.plot(estimate.value, row, "k|", markersize=18)
    axes.set_yticks(range(len(groups)), [_label(group.name, 30) for group in groups])
    label = f"Final {groups[0].measure}: each seed, and their interquartile mean with its 95 % interval"
    title = _label(f"{groups[0].scoring['task']}, after {text.count(groups[0].frames)} frames", 70)
    axes.set(xlabel=label, title=title, ylim=(len(groups) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _label(words: str, width: int) -> str:
    return textwrap.fill(text.printable(without_digests(words)), width, max_lines=2, placeholder="...")
