"""Every recipe's learning check. It exits with 1 if any misses its target. A second call does only what is missing.

python benchmarks/all_recipes.py --scores recipes.csv
python benchmarks/all_recipes.py 'pendulum_*' --scores recipes.csv --seeds 5

long_recipes.py has those that take more than a few minutes.
"""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatch
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import long_recipes
from learning import score_of, train_and_score
from tables import add_score, read_scores

from lightrl.config import shipped

FIRST_SEED = 200  # no recipe was tuned on a seed this high


class Check(NamedTuple):
    """`target` is for the median over the seeds. With None there is only a figure to report."""

    target: float | None
    episodes: int = 20
    best: bool = False


def _each(names: str, check: Check) -> dict[str, Check]:
    return dict.fromkeys(names.split(), check)


CHECKS = {
    "cartpole_ppo": Check(495),
    **_each("cartpole_a2c cartpole_vpg cartpole_impala cartpole_cmaes cartpole_cem cartpole_openaies", Check(475)),
    "cartpole_dqn": Check(475, best=True),
    "cartpole_recurrent_ppo": Check(450),
    **_each("pendulum_ddpg pendulum_td3 pendulum_sac", Check(-200)),
    "pendulum_cmaes": Check(-250),
    "pendulum_recurrent_td3": Check(-300),
    "cue_drqn": Check(0.9, 1000),
    **_each("digits_vae digits_conv_vae", Check(-116)),
    "catch_vae_cmaes": Check(0.8, 200),
    "harlow_a3c": Check(99, 1000),
    **_each("harlow_rgu harlow_gru harlow_episodic", Check(95, 1000)),
    "bandit_a3c": Check(None, 4000),
    "two_step_a3c": Check(None, 500),
    "minigrid_lesson": Check(0.9),
    **_each("minigrid_lesson_empty minigrid_lesson_doorkey", Check(0.7)),
    **_each("minigrid_epsilon_greedy minigrid_epsilon_z minigrid_rnd", Check(None)),
    # Within 10 % of RL Baselines3 Zoo's score for the same method, and of the MinAtar paper's DQN.
    "lunarlander_dqn": Check(139, 50),
    "acrobot_ppo": Check(-81.4, 100),
    "mountaincar_dqn": Check(-111, 100),
    "mountaincar_continuous_sac": Check(90, 50),
    "minatar_pqn": Check(7.2, 100),
    "speaker_listener_mappo": Check(-13, 500),
    "spread_ippo": Check(-20, 300),
    **_each("tictactoe_ippo connect_four_ippo", Check(0.8, 2000)),
}


def measure(name: str, seed: int) -> dict:
    check = CHECKS[name]
    results = train_and_score(name, seed, {"engine.threads": 1}, check.episodes, best=check.best)
    losses = [share for key, share in results.items() if key.startswith("losses")]
    spent = {"frames": results["frames"], "seconds": results["seconds"]}
    games = {"wins": results.get("wins"), "losses_on_worse_side": max(losses, default=None)}
    return {"recipe": name, "seed": seed, **spent, "score": score_of(results), **games}


def print_table(names: list[str], rows: list[dict]) -> bool:
    """Returns whether every target is met."""
    print("| recipe | frames | score on each seed | median | target |\n|---|---|---|---|---|")
    is_met = True
    for name in names:
        runs = sorted((row for row in rows if row["recipe"] == name), key=lambda row: int(row["seed"]))
        median, target = statistics.median(float(run["score"]) for run in runs), CHECKS[name].target
        is_short = target is not None and median < target
        is_met &= not is_short
        scores, verdict = ", ".join(run["score"] for run in runs), f"{target or 'none'}{', missed' * is_short}"
        print(f"| `{name}` | {int(runs[0]['frames']) / 1e3:,.0f}k | {scores} | {median:.4g} | {verdict} |")
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--scores", type=Path, required=True, help="a table, to which each run adds a row")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if unchecked := set(shipped.shipped_recipes()) - set(CHECKS) - set(long_recipes.EPISODES):
        sys.exit(f"Add a check for {', '.join(sorted(unchecked))}.")
    names = [name for name in CHECKS if any(fnmatch(name, each) for each in args.patterns)]
    if not names:
        sys.exit("No recipe matches. The longest are in long_recipes.py.")
    done = {(row["recipe"], int(row["seed"])) for row in read_scores(args.scores)}
    wanted = [(name, FIRST_SEED + index) for index in range(args.seeds) for name in names]
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        for run in as_completed(pool.submit(measure, *each) for each in wanted if each not in done):
            add_score(args.scores, run.result())
    sys.exit(not print_table(names, read_scores(args.scores)))


if __name__ == "__main__":
    main()
