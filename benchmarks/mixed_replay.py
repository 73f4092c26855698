"""IMPALA on MinAtar's Space Invaders, replaying half of each batch uniformly, as elite replay, and by random scores.

python benchmarks/mixed_replay.py --out runs/mixed     # the same command goes on after a stop
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from scipy import stats
from tables import write_scores

from lightrl import Callback, Engine, Linear, Recipe
from lightrl.algorithms import IMPALA
from lightrl.experiments import sweep
from lightrl.replay import EliteReplay, UniformReplay
from lightrl.storage.metrics_file import read_metrics


class RandomScores(EliteReplay):
    """Keeps elite replay's preference for the least used, and drops its distance."""

    def score(self, stored, slots):
        return stored.rng.random(len(slots))


class ProcessorTime(Callback):
    def on_start(self, run):
        self.start = time.process_time()

    def on_finish(self, run, summary):
        (run.folder / "processor_seconds").write_text(f"{time.process_time() - self.start:.1f}")


# These follow atari_impala_elite: a buffer that spans 2,000 updates, and oversampling that stays high.
ARMS = {
    "uniform": UniformReplay(buffer_size=250_000),
    "elite": EliteReplay(buffer_size=250_000, oversampling=Linear(6, 4)),
    "random scores": RandomScores(buffer_size=250_000, oversampling=Linear(6, 4)),
}
NETWORK = {"image_layout": "flat", "normalize_observations": False, "hidden": (128, 128), "activation": "relu"}


def train(arm: str, args: argparse.Namespace) -> list[dict]:
    algorithm = IMPALA(lr=Linear(2e-3, 0), rollout_steps=16, replay=ARMS[arm], warmup_frames=2000, **NETWORK)
    engine = Engine(
        frames=args.frames,
        workers=0,
        threads=1,
        eval_episodes=32,
        eval_max_steps=2000,
        checkpoint_every=None,
        callbacks=[ProcessorTime()],
    )
    recipe, rows = Recipe(algorithm, f"MinAtar/{args.game}-v1", engine), []
    for run in sweep(recipe, seeds=args.seeds, out=args.out / args.game / arm, parallel=args.jobs, console=False):
        if run["error"]:
            raise SystemExit(run["error"])
        folder = Path(run["folder"])
        curve = [row["eval/return_mean"] for row in read_metrics(folder) if "eval/return_mean" in row]
        seconds = float((folder / "processor_seconds").read_text())
        scores = {"area": statistics.mean(curve), "final": curve[-1], "processor_seconds": seconds}
        rows.append({"game": args.game, "replay": arm, "seed": run["seed"], **scores})
    return rows


def interval(values: np.ndarray) -> str:
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{values.mean():.2f} ± {(high - low) / 2:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--game", default="SpaceInvaders")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--frames", type=int, default=400_000)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    runs = {arm: train(arm, args) for arm in ARMS}
    write_scores(args.out / "mixed-replay.csv", [row for rows in runs.values() for row in rows])
    measures = ("area", "final", "processor_seconds")
    scores = {arm: {key: np.array([row[key] for row in rows]) for key in measures} for arm, rows in runs.items()}
    print("| replay | area under the curve | final return | processor seconds |\n|---|---|---|---|")
    for arm, own in scores.items():
        print(f"| {arm} |", " | ".join(map(interval, own.values())), "|")
    for first, second in (("elite", "uniform"), ("elite", "random scores"), ("random scores", "uniform")):
        one, other = scores[first]["area"], scores[second]["area"]
        low, high = stats.ttest_ind(one, other, equal_var=False).confidence_interval()
        print(f"area, {first} less {second}: {one.mean() - other.mean():.2f}, from {low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
