"""Untouched defaults beside those of Stable-Baselines3, at equal frames. A second call does only what is missing.

pip install ".[benchmarks]"
python benchmarks/defaults.py --out runs/defaults            # the held-out half of the suite
python benchmarks/defaults.py --out runs/defaults --tuning   # the other half
"""

import argparse
import json
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from tables import write_scores

from lightrl import Engine, Env, Recipe
from lightrl.algorithms import METHODS
from lightrl.experiments import interquartile_mean, report, sweep

# By task, the frames of each method that fits it.
TUNING = {
    "LunarLander-v3": {"ppo": 100_000, "dqn": 100_000},
    "Acrobot-v1": {"ppo": 50_000, "dqn": 50_000},
    "MinAtar/Breakout-v1": {"ppo": 50_000, "dqn": 50_000},
    "shimmy:dm_control/cartpole-swingup-v0": {"ppo": 100_000, "sac": 8000},
    "Hopper-v5": {"ppo": 100_000, "sac": 8000},
}
HELD_OUT = {
    "MinAtar/SpaceInvaders-v1": {"ppo": 40_960, "dqn": 40_000},
    "MiniGrid-Empty-Random-6x6-v0": {"ppo": 40_960, "dqn": 40_000},
    "FrozenLake-v1": {"ppo": 40_960, "dqn": 40_000},
    "InvertedDoublePendulum-v5": {"ppo": 40_960, "sac": 6000},
    "Reacher-v5": {"ppo": 40_960, "sac": 6000},
    "Walker2d-v5": {"ppo": 100_000},
}
EPISODES = 30
MOST_BEHIND = 0.1  # on any task, in normalised score


def play(task: str, act) -> float:
    env, returns = gym.wrappers.FlattenObservation(Env(task).make_one()), []
    env.action_space.seed(0)
    for episode in range(EPISODES):
        observation, total, done = env.reset(seed=10**6 + episode)[0], 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(env, observation))
            total, done = total + float(reward), terminated or truncated
        returns.append(total)
    return statistics.mean(returns)


def peer_score(method: str, task: str, frames: int, seed: int, file: Path) -> float:
    if not file.exists():
        import stable_baselines3

        torch.set_num_threads(1)
        env = gym.wrappers.FlattenObservation(Env(task).make_one())
        model = getattr(stable_baselines3, method.upper())("MlpPolicy", env, seed=seed).learn(frames)
        score = play(task, lambda _, observation: model.predict(observation, deterministic=True)[0][()])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(score))
    return json.loads(file.read_text())


def own_scores(method: str, task: str, frames: int, seeds: int, jobs: int, out: Path) -> list[float]:
    engine = Engine(frames=frames, eval_every=frames, eval_episodes=EPISODES, checkpoint_every=None, threads=1)
    runs = sweep(Recipe(METHODS[method](), task, engine), seeds=seeds, parallel=jobs, out=out, console=False)
    return [run["score"] for run in runs]


def print_comparison(scores: dict[tuple[str, str], list[list[float]]]) -> bool:
    """A normalised score is 0 for random play, and 1 for the better library's mean. Returns whether lightrl wins."""
    print("| method | task | random | lightrl | Stable-Baselines3 | normalised means |\n" + "|---" * 6 + "|")
    random = {task: play(task, lambda env, _: env.action_space.sample()) for task in {task for _, task in scores}}
    pooled: dict[str, list[np.ndarray]] = {}
    for (method, task), both in scores.items():
        gains = np.array(both) - random[task]
        pooled.setdefault(method, []).append(gains := gains / abs(gains.mean(1).max()))
        cells = ["; ".join(f"{score:.4g}" for score in each) for each in (*both, gains.mean(1).round(2))]
        print(f"| {method} | {task} | {random[task]:.3g} |", " | ".join(cells), "|")
    is_met = True
    for method, tasks in pooled.items():
        ours, theirs = (interquartile_mean(each).value for each in np.concatenate(tasks, 1))
        behind = sum(gains[0].mean() < gains[1].mean() - MOST_BEHIND for gains in tasks)
        print(f"{method}: interquartile mean {ours:.2f} against {theirs:.2f}; {behind} over {MOST_BEHIND:.0%} behind")
        is_met &= ours > theirs and not behind
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--methods", nargs="+", default=["ppo", "dqn", "sac"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    scores, rows = {}, []
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        for task, budgets in (TUNING if args.tuning else HELD_OUT).items():
            for method in [each for each in budgets if each in args.methods]:
                frames = budgets[method]
                name = f"{method}-{task.rpartition('/')[2]}-{frames}"
                files = [args.out / "peer" / f"{name}-{seed}.json" for seed in range(args.seeds)]
                theirs = [pool.submit(peer_score, method, task, frames, *each) for each in enumerate(files)]
                theirs = [each.result() for each in theirs]
                ours = own_scores(method, task, frames, args.seeds, args.jobs, args.out / name)
                scores[method, task] = [ours, theirs]
                for seed in range(args.seeds):
                    run = {"method": method, "task": task, "frames": frames, "seed": seed}
                    rows.append(run | {"lightrl": ours[seed], "stable_baselines3": theirs[seed]})
    write_scores(args.out / f"defaults-{'tuning' if args.tuning else 'held-out'}.csv", rows)
    report(args.out)
    sys.exit(not print_comparison(scores))


if __name__ == "__main__":
    main()
