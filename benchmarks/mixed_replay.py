"""IMPALA on CartPole with no replay, and with half of each batch replayed under each rule, with 95 % intervals.

Collection is synchronous and in one process, so every figure but the seconds repeats exactly.
"""

import argparse
import statistics
import tempfile

from scipy import stats

from lightrl import Callback, Linear, Recipe
from lightrl.replay import AttentiveReplay, EliteReplay, UniformReplay

RULES = {
    "none": (),
    "uniform": UniformReplay(),
    "attentive": AttentiveReplay(),
    **{f"elite {strategy}": EliteReplay(strategy=strategy) for strategy in (1, 2, 3, 4)},
}


class Scores(Callback):
    def __init__(self) -> None:
        self.returns: list[float] = []

    def on_evaluation(self, run, results) -> None:
        self.returns.append(results["return_mean"])


def interval(values: list[float]) -> str:
    half = stats.t.ppf(0.975, len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):.0f} +- {half:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--frames", type=int, default=80_000)
    args = parser.parse_args()
    print("| replay | mean of the ten evaluations | final return | each seed's | seconds |")
    for name, rule in RULES.items():
        curves, seconds = [], []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as out:
                engine = {"seed": seed, "frames": args.frames, "out": out, "workers": 0, "num_envs": 16}
                engine |= {"console": False, "checkpoint_every": None, "callbacks": [scores := Scores()]}
                changes = {f"engine.{key}": value for key, value in engine.items()}
                changes |= {"algorithm.replay": rule, "algorithm.lr": Linear(2e-3, 0)}  # quicker, for so short a run
                seconds.append(Recipe.load("cartpole_impala").override(changes).fit()["seconds"])
            curves.append(scores.returns)
        means, finals = [statistics.mean(curve) for curve in curves], [curve[-1] for curve in curves]
        each = ", ".join(f"{final:.0f}" for final in finals)
        print(
            f"| {name} | {interval(means)} | {interval(finals)} | {each} | {statistics.mean(seconds):.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
