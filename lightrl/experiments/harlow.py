"""The Harlow figure: accuracy by trial, one curve for each fifth of training."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightrl.aliases import Results
from lightrl.config.configurable import Configurable
from lightrl.engine.run import Callback, Run
from lightrl.storage.metrics_file import read_metrics

PARTS = 5
_COLUMN = "train/trial_accuracy_{}"


class TrialAccuracyPlot(Configurable, Callback):
    """Saves trial_accuracy.png in the run folder when the run ends."""

    def on_finish(self, run: Run, summary: Results) -> None:
        try:
            if summary["status"] != "interrupted" and (curves := accuracy_by_fifth(run.folder)) is not None:
                path = run.folder / "trial_accuracy.png"
                draw([curves], (summary["evaluation"] or {}).get("trial_accuracy")).savefig(path)
                run.say(f"Saved {path}")
        except Exception as error:  # the training is worth more than its picture
            run.say(f"The figure could not be drawn ({type(error).__name__}: {error}).")


def accuracy_by_fifth(folder: Path) -> np.ndarray | None:
    """[5, trials], over each fifth of the training episodes. A row that straddles two is shared between them."""
    rows = [row for row in read_metrics(folder) if _COLUMN.format(1) in row]
    if not rows:
        return None
    present = {name for row in rows for name in row}
    columns = itertools.takewhile(present.__contains__, map(_COLUMN.format, itertools.count(1)))
    counts = np.array([row["train/episodes"] for row in rows])
    played, edges = np.cumsum([0, *counts]), np.linspace(0, counts.sum(), PARTS + 1)

    def by_fifth(amounts: np.ndarray) -> np.ndarray:
        return np.diff(np.interp(edges, played, np.cumsum([0, *amounts])))

    curves = []
    for column in columns:
        reached = counts * [column in row for row in rows]  # episodes may differ in their number of trials
        with np.errstate(invalid="ignore"):
            curves.append(by_fifth(reached * [row.get(column, 0.0) for row in rows]) / by_fifth(reached))
    return np.array(curves).T


def draw(runs: Sequence[np.ndarray], final: Sequence[float] | None = None) -> Any:
    """A figure of the runs' mean curves. `final` is the accuracy with frozen weights."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.2), dpi=130, layout="constrained")
    axes, trials = figure.subplots(), np.arange(1, min(each.shape[1] for each in runs) + 1)
    axes.axhline(50, color="0.6", linewidth=1, linestyle=":")
    for part, curve in enumerate(np.mean([each[:, : len(trials)] for each in runs], axis=0)):
        span = f"{100 * part // PARTS}-{100 * (part + 1) // PARTS} %"
        axes.plot(trials, 100 * curve, "o-", color=colormaps["viridis"](0.9 - 0.2 * part), label=span, markersize=4)
    if final is not None:
        percent = 100 * np.ravel(final)
        axes.plot(np.arange(len(percent)) + 1, percent, "x--", color="crimson", label="final, frozen weights")
    title = "Harlow task" + (f", mean of {len(runs)} seeds" if len(runs) > 1 else "")
    axes.set(xlabel="Trial", ylabel="Correct choices (%)", title=title, ylim=(min(40, axes.get_ylim()[0]), 102))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="Training episodes", loc="outside right center", frameon=False)
    return figure
