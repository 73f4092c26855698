"""Every recipe's learning check. It prints a table as they end, and exits with 1 if any misses its target.

python benchmarks/all_recipes.py              # those that take minutes
python benchmarks/all_recipes.py --long       # also those that take up to an hour a seed
python benchmarks/all_recipes.py 'pendulum_*' # by name
"""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from multiprocessing import get_context
from typing import NamedTuple

import long_recipes
from learning import score_of, train_and_score

from lightrl.config import shipped


class Check(NamedTuple):
    """`target` is for the median over the seeds. With None there is only a figure to report."""

    target: float | None
    seeds: int = 5
    episodes: int = 20
    best: bool = False
    frames: int | None = None
    long: bool = False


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
    "cue_drqn": Check(0.9, 3, 1000),
    **_each("digits_vae digits_conv_vae", Check(-116, 1)),
    "catch_vae_cmaes": Check(0.8, 1, 200),
    "harlow_a3c": Check(99, 3, 1000),
    "bandit_a3c": Check(None, 1, 4000),
    "two_step_a3c": Check(None, 3, 500),
    "harlow_rgu": Check(95, 3, 1000),
    **_each("harlow_gru harlow_episodic", Check(95, 1, 1000)),
    "minigrid_lesson": Check(0.9, 3),
    **_each("minigrid_lesson_empty minigrid_lesson_doorkey", Check(0.7, 3)),
    **_each("minigrid_epsilon_greedy minigrid_epsilon_z minigrid_rnd", Check(None, 1)),
    # Within 10 % of RL Baselines3 Zoo's score for the same method, and of the MinAtar paper's DQN.
    "lunarlander_dqn": Check(139, 3, 50),
    "acrobot_ppo": Check(-81.4, 3, 100),
    "mountaincar_dqn": Check(-111, 3, 100),
    "mountaincar_continuous_sac": Check(90, 3, 50),
    "minatar_pqn": Check(7.2, 3, 100),
    "speaker_listener_mappo": Check(-13, 3, 500),
    "spread_ippo": Check(-20, 3, 300),
    **_each("tictactoe_ippo connect_four_ippo", Check(0.8, 3, 2000)),
    "halfcheetah_ppo": Check(5237, 1),  # within 10 % of the Zoo's
    **_each("halfcheetah_td3 halfcheetah_sac", Check(2400, 3, frames=50_000, long=True)),
    "harlow_original": Check(90, 1, 1000, long=True),
    **_each("breakout_ddqn_short breakout_impala_short", Check(5, 1, best=True, long=True)),
}


def score(name: str, seed: int) -> tuple[float, int]:
    check = CHECKS[name]
    settings = {"engine.threads": 1} | ({"engine.frames": check.frames} if check.frames else {})
    results = train_and_score(name, seed, settings, check.episodes, best=check.best)
    return score_of(results), results["frames"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", type=int, help="for every recipe, in place of its usual number")
    args = parser.parse_args()
    if unchecked := set(shipped.shipped_recipes()) - set(CHECKS) - set(long_recipes.EPISODES):
        sys.exit(f"Add a check for {', '.join(sorted(unchecked))}.")
    names = [name for name in CHECKS if any(fnmatch(name, each) for each in args.patterns)]
    names, missed = [name for name in names if args.long or not CHECKS[name].long], False
    if not names:
        sys.exit("No recipe matches. The longest need --long.")
    print("| recipe | frames | score on each seed | median | target |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        counts = {name: args.seeds or CHECKS[name].seeds for name in names}
        runs = {name: [pool.submit(score, name, seed) for seed in range(counts[name])] for name in names}
        for name, seeds in runs.items():
            scores, frames = zip(*(each.result() for each in seeds), strict=True)
            median, target = statistics.median(scores), CHECKS[name].target
            missed |= (short := target is not None and median < target)
            listed, verdict = ", ".join(f"{each:.4g}" for each in scores), f"{target or 'none'}{', missed' * short}"
            print(f"| `{name}` | {min(frames) / 1e3:,.0f}k | {listed} | {median:.4g} | {verdict} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
