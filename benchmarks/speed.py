"""Two ratios, each measured beside its peer in one run. Run nothing else meanwhile.

python benchmarks/speed.py a3c       # against a plain A3C loop, on the original's network; target 10 x
python benchmarks/speed.py overhead  # the Engine against the same maths in a bare loop; target under 10 %
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time

import plain_a3c
import torch

from lightrl import Callback, Recipe
from lightrl.collect.collector import ArrayCollector
from lightrl.collect.source import WorkerSpec
from lightrl.runtime.clock import Clock


class Stopwatch(Callback):
    """Frames a second from the first row of metrics to the last, which leaves out start-up."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def on_metrics(self, run, row) -> None:
        self.marks.append((time.perf_counter(), run.clock.frames))

    def rate(self, skip: int) -> float:
        (started, first), (ended, last) = self.marks[skip], self.marks[-1]
        return (last - first) / (ended - started)


def engine_rate(recipe: Recipe, skip: int = 0) -> float:
    """With the console, metrics.csv and checkpoints, but no evaluation, which the peers do not do either."""
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        recipe.override({"engine.out": out, "engine.callbacks": [stopwatch], "engine.eval_every": None}).fit()
    return stopwatch.rate(skip)


def bare_rate(recipe: Recipe) -> float:
    algorithm, engine = recipe.algorithm.replace(), recipe.engine
    algorithm.ensure_built(recipe.env.make(1).spaces)
    algorithm.clock = clock = Clock(engine.frames)
    placement = WorkerSpec(recipe.env, 0, engine.num_envs, 0, 0, torch.device("cpu"))
    collector = ArrayCollector(algorithm.policy, algorithm.rollout_plan(), placement)
    algorithm.update(collector.rollout())
    started = time.perf_counter()
    while not clock.spent:
        batch = collector.rollout()
        clock.frames += batch.numel()
        algorithm.update(batch)
    return clock.frames / (time.perf_counter() - started)


def compare(name: str, ours, theirs, repeats: int) -> list[float]:
    pairs = [(ours(), theirs()) for _ in range(repeats)]
    for mine, other in pairs:
        print(f"lightrl {mine:,.0f} frames/s, {name} {other:,.0f}")
    return sorted(mine / other for mine, other in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["a3c", "overhead"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    harlow = Recipe.load("harlow_a3c")
    if args.which == "a3c":
        recipe = harlow.override({"algorithm.hidden": (64, 128), "algorithm.core_size": 256, "engine.frames": 300_000})
        ratios = compare(
            "plain A3C",
            lambda: engine_rate(recipe, skip=4),
            lambda: plain_a3c.frames_per_second(recipe.engine.workers, seconds=8),
            args.repeats,
        )
        print(f"{statistics.median(ratios):.1f} x the plain loop ({ratios[0]:.1f} to {ratios[-1]:.1f}); target 10 x")
    else:
        # A quarter of the recipe, logging and saving as often as the whole of it does.
        intervals = {"engine.log_every": 12_500, "engine.checkpoint_every": 250_000}
        recipe = harlow.override({"engine.workers": 0, "engine.num_envs": 64, "engine.frames": 625_000, **intervals})
        ratios = compare(
            "bare loop",
            lambda: engine_rate(recipe),
            lambda: bare_rate(recipe),
            args.repeats,
        )
        costs = sorted(1 / ratio - 1 for ratio in ratios)
        print(f"overhead {statistics.median(costs):.1%} ({costs[0]:.1%} to {costs[-1]:.1%}); target under 10 %")


if __name__ == "__main__":
    main()
