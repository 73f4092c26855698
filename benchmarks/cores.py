"""The cores on four of POPGym's tasks, beside no memory. Needs `pip install popgym`.

python benchmarks/cores.py --frames 500000 --seeds 3
"""

import argparse
import tempfile
import time

from lightrl import Engine, Linear
from lightrl.algorithms import PPO

TASKS = ("RepeatPreviousEasy", "RepeatFirstEasy", "PositionOnlyCartPoleEasy", "CountRecallEasy")
CORES = ("none", "lstm", "gru", "mingru", "transformer")


def train(core: str, task: str, seed: int, frames: int) -> tuple[float, float]:
    """The greedy return of the final weights, and the seconds of processor time."""
    settings = {"hidden": (64,), "rollout_steps": 64, "batch_size": 512, "epochs": 3, "gamma": 0.9, "gae_lambda": 0.8}
    algorithm = PPO(core=None if core == "none" else core, lr=Linear(3e-3, 0, after=0.5), entropy_cost=0.01, **settings)
    env, started = f"popgym:popgym-{task}-v0", time.process_time()
    with tempfile.TemporaryDirectory() as out:
        quiet = {"eval_every": None, "checkpoint_every": None, "console": False}
        engine = Engine(frames=frames, seed=seed, num_envs=32, threads=1, out=out, **quiet)
        engine.fit(algorithm, env)
    seconds = time.process_time() - started
    return engine.evaluate(algorithm, env, episodes=64)["return_mean"], seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cores", nargs="*", default=CORES)
    parser.add_argument("--frames", type=int, default=50_000)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    print("| core |", " | ".join(TASKS), "| seconds a run |\n" + "|---" * (len(TASKS) + 2) + "|")
    for core in args.cores:
        runs = [[train(core, task, seed, args.frames) for seed in range(args.seeds)] for task in TASKS]
        cells = ["; ".join(f"{score:.2f}" for score, _ in some) for some in runs]
        cost = sum(seconds for some in runs for _, seconds in some) / (len(TASKS) * args.seeds)
        print(f"| {core} |", " | ".join(cells), f"| {cost:.0f} |", flush=True)
