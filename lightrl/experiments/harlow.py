"""The Harlow figure: accuracy by trial, one curve for each fifth of training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightrl import storage
from lightrl.config.configurable import Configurable
from lightrl.engine.metrics import read_rows
from lightrl.engine.run import Callback, Run
from lightrl.envs.harlow import TRIALS

PARTS = 5
_COLUMNS = [f"train/trial_accuracy_{trial}" for trial in range(1, TRIALS + 1)]


class TrialAccuracyPlot(Configurable, Callback):
    """Saves trial_accuracy.png in the run folder when the run ends."""

    def on_finish(self, run: Run, summary: dict[str, Any]) -> None:
        if summary["status"] != "interrupted" and (curves := accuracy_by_fifth(run.folder)) is not None:
            path = run.folder / "trial_accuracy.png"
            draw([curves], (summary["evaluation"] or {}).get("trial_accuracy")).savefig(path)
            run.say(f"Saved {path}")


def accuracy_by_fifth(folder: Path) -> np.ndarray | None:
    """[5, 6], over each fifth of the training episodes. A row of metrics that straddles two is shared between them."""
    rows = [row for row in read_rows(folder / storage.METRICS) if _COLUMNS[0] in row]
    if not rows:
        return None
    counts = np.array([row["train/episodes"] for row in rows])
    wins = counts[:, None] * np.array([[row[column] for column in _COLUMNS] for row in rows])
    played, edges = np.cumsum([0, *counts]), np.linspace(0, counts.sum(), PARTS + 1)
    won_by_edge = np.array([np.interp(edges, played, np.cumsum([0, *trial])) for trial in wins.T]).T
    return np.diff(won_by_edge, axis=0) / np.diff(edges)[:, None]


def draw(runs: Sequence[np.ndarray], final: Sequence[float] | None = None) -> Any:
    """A figure of the runs' mean curves. `final` is the accuracy with frozen weights."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.2), dpi=130, layout="constrained")
    axes, trials = figure.subplots(), np.arange(1, TRIALS + 1)
    axes.axhline(50, color="0.6", linewidth=1, linestyle=":")
    for part, curve in enumerate(np.mean(runs, axis=0)):
        span = f"{100 * part // PARTS}-{100 * (part + 1) // PARTS} %"
        axes.plot(trials, 100 * curve, "o-", color=colormaps["viridis"](0.9 - 0.2 * part), label=span, markersize=4)
    if final is not None:
        axes.plot(trials, 100 * np.array(final), "x--", color="crimson", label="final, frozen weights")
    title = "Harlow task" + (f", mean of {len(runs)} seeds" if len(runs) > 1 else "")
    axes.set(xlabel="Trial", ylabel="Correct choices (%)", title=title, ylim=(min(40, axes.get_ylim()[0]), 102))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="Training episodes", loc="outside right center", frameon=False)
    return figure
