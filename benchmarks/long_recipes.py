"""The recipes with long budgets, each trained unchanged until it ends or twenty minutes have passed.

python benchmarks/long_recipes.py --scores long-recipes.csv    # the same command goes on with those that it lacks
python benchmarks/long_recipes.py 'halfcheetah_*' --scores long-recipes.csv --minutes 5
"""

import argparse
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from learning import score_of
from tables import add_score, read_scores

from lightrl import Callback, Engine, Recipe
from lightrl.algorithms.hooks import Run

EPISODES = {
    **dict.fromkeys(["halfcheetah_ppo", "halfcheetah_sac", "halfcheetah_td3"], 10),
    **dict.fromkeys(["bipedalwalker_tqc", "hopper_tqc", "walker2d_tqc"], 10),
    "harlow_original": 1000,
    **dict.fromkeys(["breakout_ddqn_short", "breakout_impala_short", "atari_ddqn", "atari_impala_elite"], 16),
}
COLUMNS = ["recipe", "seed", "minutes", "frames", "budget", "random", "score", "deviation", "train_return"]


class Deadline(Callback):
    def __init__(self, minutes: float) -> None:
        self.minutes = minutes

    def on_start(self, run: Run) -> None:
        self._end = time.monotonic() + 60 * self.minutes

    def on_rollout(self, run: Run, batch: Any) -> None:
        if time.monotonic() > self._end:
            run.stop()


def measure(name: str, seed: int, minutes: float) -> dict:
    recipe = Recipe.load(name)
    with tempfile.TemporaryDirectory() as scratch:
        own = {"seed": seed, "out": Path(scratch, "run"), "console": False}
        own["callbacks"] = [*recipe.engine.callbacks, Deadline(minutes)]
        recipe = recipe.override({f"engine.{key}": value for key, value in own.items()})
        summary = recipe.fit()
    judge = Engine(seed=seed, eval_episodes=EPISODES[name], eval_max_steps=5000, console=False)
    random, trained = (judge.evaluate(player, recipe.env) for player in ("random", recipe.algorithm))
    scores = score_of(random), score_of(trained), trained["return_std"], summary["train_return"]
    spent = f"{summary['seconds'] / 60:.1f}", summary["frames"], recipe.engine.frames
    return dict(zip(COLUMNS, (name, seed, *spent, *scores), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--scores", type=Path, required=True, help="a table, to which each run adds a row")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    done = {(row["recipe"], int(row["seed"])) for row in read_scores(args.scores)}
    for name in EPISODES:
        if (name, args.seed) not in done and any(fnmatch(name, each) for each in args.patterns):
            row = measure(name, args.seed, args.minutes)
            add_score(args.scores, row)
            print(row, flush=True)


if __name__ == "__main__":
    main()
