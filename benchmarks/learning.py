"""Trains a recipe on several seeds, and scores each final policy on fresh episodes.

python benchmarks/learning.py cartpole_ppo --seeds 0 1 2 3 4
python benchmarks/learning.py harlow_a3c --seeds 0 --episodes 1000 --set algorithm.core=gru
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

from lightrl import Recipe
from lightrl.cli.parsing import parse_values, split_assignments
from lightrl.engine.signatures import type_in


def score_of(results: dict) -> float:
    """The mean return, or a method's own measure. For Harlow it is the per cent right on trials 2 to 6."""
    if "trial_accuracy" in results:
        return 100 * statistics.mean(results["trial_accuracy"][1:])
    return results["score"] if "score" in results else results["return_mean"]


def train_and_score(name: str, seed: int, settings: dict, episodes: int, best: bool, out: Path | None = None) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        own = {"engine.seed": seed, "engine.out": Path(out or scratch, str(seed)), "engine.console": False}
        recipe = Recipe.load(name).override(settings | own)
        summary, scored = recipe.fit(), recipe.algorithm
        if best:
            scored = scored.load_from_checkpoint(Path(summary["folder"], "checkpoints", "best.ckpt"))
    results = recipe.engine.evaluate(scored, recipe.env, episodes=episodes)
    return {
        "frames": summary["frames"],
        "seconds": round(summary["seconds"]),
        "score": scored.problem.score(results),
        **results,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    parser.add_argument("--best", action="store_true", help="score the best checkpoint instead")
    args = parser.parse_args()
    scores, settings = [], parse_values(split_assignments(args.set), partial(type_in, Recipe.load(args.recipe)))
    for seed in args.seeds:
        results = train_and_score(args.recipe, seed, settings, args.episodes, args.best, args.out)
        scores.append(results["score"])
        print(json.dumps({"recipe": args.recipe, "set": args.set, "seed": seed, **results}), flush=True)
    print(f"median score {statistics.median(scores):.4g}, mean {statistics.mean(scores):.4g}")


if __name__ == "__main__":
    main()
