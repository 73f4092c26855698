"""IMPALA on two MinAtar games with no replay, and with half of each batch replayed uniformly or as elite replay.

python benchmarks/mixed_replay.py --out runs/mixed     # the same command goes on after a stop
"""

import argparse
import statistics
from pathlib import Path

from scipy import stats

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import IMPALA
from lightrl.experiments import sweep

GAMES = ["Breakout", "SpaceInvaders"]
RULES = {"none": (), "uniform": "uniform", "elite": "elite"}


def interval(values: list[float]) -> str:
    half = stats.t.ppf(0.975, len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):.1f} ± {half:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--frames", type=int, default=400_000)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    network = {"image_layout": "flat", "normalize_observations": False, "hidden": (128, 128), "activation": "relu"}
    engine = Engine(
        frames=args.frames, workers=0, threads=1, eval_every=args.frames, eval_episodes=100, eval_max_steps=2000
    )
    print("| game | replay | final return | each seed's |\n|---|---|---|---|")
    for game in GAMES:
        for name, rule in RULES.items():
            algorithm = IMPALA(lr=Linear(2e-3, 0), rollout_steps=16, replay=rule, **network)
            recipe, out = Recipe(algorithm, f"MinAtar/{game}-v1", engine), args.out / game / name
            scores = [
                run["score"] for run in sweep(recipe, seeds=args.seeds, out=out, parallel=args.jobs, console=False)
            ]
            each = ", ".join(f"{score:.1f}" for score in scores)
            print(f"| {game} | {name} | {interval(scores)} | {each} |", flush=True)


if __name__ == "__main__":
    main()
