"""LESSON beside three fixed ways to explore, on three MiniGrid tasks. It prints a table, and draws exploration.png.

python benchmarks/exploration.py --out runs/exploration     # the same command goes on after a stop
"""

import argparse
from pathlib import Path
from typing import Any

import envpool
import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from lightrl import Engine, Env, Recipe
from lightrl.experiments import sweep
from lightrl.policies.q import OPTIONS
from lightrl.storage.metrics_file import read_metrics

TASKS = {"Empty-16x16": 500_000, "DoorKey-8x8": 500_000, "DoorKey-6x6": 200_000}
METHODS = ["lesson", "epsilon_greedy", "epsilon_z", "rnd"]
# The recipes are for 30k frames. These make a long run affordable, and are the same for every method.
SETTINGS = {"algorithm.batch_size": 128, "algorithm.updates_per_frame": 1 / 32, "algorithm.rollout_steps": 4}


class Room(gym.vector.VectorWrapper):
    """envpool's MiniGrid, which is nine times as fast as the original, without its constant mission."""

    def __init__(self, task: str, num_envs: int, seed: int) -> None:
        name = f"MiniGrid-{task}-v0"
        super().__init__(
            envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, num_threads=1, max_episode_steps=100)
        )
        seen = gym.spaces.Dict({key: self.env.observation_space[key] for key in ("image", "direction")})
        self.single_observation_space, self.single_action_space = seen, self.env.action_space
        self.observation_space = gym.vector.utils.batch_space(seen, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.env.action_space, num_envs)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def reset(self, **_: Any) -> Any:
        observation, _ = self.env.reset()
        return {key: observation[key] for key in self.single_observation_space}, {}

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, _ = self.env.step(actions)
        seen = {key: observation[key] for key in self.single_observation_space}
        return seen, reward, terminated, truncated, {"is_success": reward > 0}


def train(task: str, method: str, args: argparse.Namespace) -> list[Path]:
    frames, every = TASKS[task], TASKS[task] // 25
    engine = Engine(
        frames=frames, num_envs=32, eval_every=every, log_every=every, eval_episodes=32, threads=1, compile=True
    )
    recipe = Recipe(Recipe.load(f"minigrid_{method}").algorithm, Env(Room, task=task), engine).override(SETTINGS)
    runs = sweep(recipe, seeds=args.seeds, out=args.out / task / method, parallel=args.jobs, console=False)
    if errors := [run["error"] for run in runs if run["error"]]:
        raise SystemExit(errors[0])
    return [Path(run["folder"]) for run in runs]


def curves(folders: list[Path], column: str) -> tuple[np.ndarray, np.ndarray]:
    """Thousands of frames, and [seeds, points] values."""
    runs = []
    for folder in folders:
        runs.append(np.array([(row["frames"] / 1e3, row[column]) for row in read_metrics(folder) if column in row]).T)
    return runs[0][0], np.array([np.interp(runs[0][0], *run) for run in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    figure = Figure(figsize=(12, 6), dpi=100, layout="constrained")
    print("| task | method | final success, % | mean over the run, % |\n|---|---|---|---|")
    for task, (scores, shares) in zip(TASKS, figure.subplots(2, len(TASKS), sharex="col").T, strict=True):
        runs = {method: train(task, method, args) for method in METHODS}
        for method, folders in runs.items():
            frames, success = curves(folders, "eval/success")
            cells = [", ".join(f"{100 * each:.0f}" for each in values) for values in (success[:, -1], success.mean(1))]
            print(f"| {task} | {method} |", " | ".join(cells), "|", flush=True)
            scores.plot(frames, success.mean(0), label=method)
            scores.fill_between(frames, success.min(0), success.max(0), alpha=0.15)
        for option, colour in zip(OPTIONS, ("C4", "C5", "C6", "C7"), strict=True):
            frames, share = curves(runs["lesson"], f"share/{option}")
            shares.plot(frames, share.mean(0), colour, label=option)
        scores.set(title=task, ylabel="greedy episodes that succeed", ylim=(-0.03, 1.03))
        shares.set(xlabel="thousands of frames", ylabel="share of LESSON's steps", ylim=(0, 1))
    figure.axes[1].legend()  # the middle column has room
    figure.axes[len(TASKS) + 1].legend()
    figure.savefig(args.out / "exploration.png")


if __name__ == "__main__":
    main()
