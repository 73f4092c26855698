"""LESSON beside three fixed ways to explore, on two MiniGrid tasks. It prints a table, and draws exploration.png.

python benchmarks/exploration.py --out runs/exploration     # the same command goes on after a stop
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import envpool
import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from tables import write_scores

from lightrl import Callback, Env, Recipe
from lightrl.algorithms import DQN
from lightrl.experiments import sweep
from lightrl.policies.q import OPTIONS
from lightrl.storage.metrics_file import read_metrics

HORIZONS = {"Empty-16x16": 1024, "DoorKey-6x6": 360}
STEPS = 100  # where an episode is cut
SOLVED = 0.7
FIXED = ["epsilon_greedy", "epsilon_z", "rnd"]
CHANGES = {
    "lesson": {},
    "even_choice": {"algorithm.inverse_temperature": 0},
    "raw_views": {"algorithm.normalize_observations": False, "algorithm.novelty_lr": 1e-4},  # as the authors have them
}


class Room(gym.vector.VectorWrapper):
    """envpool's MiniGrid, which is nine times as fast as the original, without its constant mission."""

    def __init__(self, task: str, num_envs: int, seed: int) -> None:
        name = f"MiniGrid-{task}-v0"
        super().__init__(
            envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, num_threads=1, max_episode_steps=STEPS)
        )
        self.horizon = HORIZONS[task]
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
        # envpool's reward falls over `max_episode_steps`, and the original's over the task's own horizon.
        reward = np.where(reward > 0, 1 - (1 - reward) * STEPS / self.horizon, 0)
        return seen, reward, terminated, truncated, {}


class FirstReward(Callback):
    def on_episode(self, run, episode):
        if episode.total_reward > 0 and not (file := run.folder / "first_reward").exists():
            file.write_text(str(run.clock.frames))


def recipe_for(task: str, method: str) -> Recipe:
    lesson = Recipe.load("minigrid_lesson_empty").override(CHANGES.get(method, {}))
    algorithm = lesson.algorithm
    if method in FIXED:
        shared = {name: value for name, value in algorithm.settings.items() if name in DQN().settings}
        algorithm = DQN(**shared, exploration=Recipe.load(f"minigrid_{method}").algorithm.exploration)
    engine = {"eval_episodes": 32, "threads": 1, "compile": True, "callbacks": [FirstReward()]}
    engine |= {"checkpoint_every": None, "log_every": lesson.engine.frames // 25}
    recipe = Recipe(algorithm, Env(Room, task=task), lesson.engine)
    return recipe.override({f"engine.{name}": value for name, value in engine.items()})


def train(task: str, method: str, args: argparse.Namespace) -> list[dict]:
    out = args.out / task / method
    runs = sweep(recipe_for(task, method), seeds=args.seeds, out=out, parallel=args.jobs, console=False)
    if errors := [run["error"] for run in runs if run["error"]]:
        raise SystemExit(errors[0])
    return runs


def row_of(task: str, method: str, run: dict) -> dict:
    file = Path(run["folder"], "first_reward")
    first = int(file.read_text()) if file.exists() else None
    return {"task": task, "method": method, "seed": run["seed"], "return": run["score"], "first_reward": first}


def print_line(rows: list[dict]) -> None:
    solved = sum(row["return"] > SOLVED for row in rows)
    firsts = [row["first_reward"] or np.inf for row in rows]
    median = statistics.median(firsts)
    cells = rows[0]["task"], rows[0]["method"], f"{solved} of {len(rows)}"
    first = "never" if median == np.inf else f"{median / 1e3:.0f}k"
    print("|", " | ".join(cells), "|", first, "|", firsts.count(np.inf), "|", flush=True)


def mean_curve(runs: list[dict], column: str) -> tuple[np.ndarray, np.ndarray]:
    """Thousands of frames, and the mean of the runs there."""
    curves = []
    for run in runs:
        rows = read_metrics(Path(run["folder"]))
        curves.append(np.array([(row["frames"] / 1e3, row[column]) for row in rows if column in row]).T)
    return curves[0][0], np.mean([np.interp(curves[0][0], *curve) for curve in curves], 0)


def draw(runs: dict[str, dict[str, list[dict]]], path: Path) -> None:
    figure = Figure(figsize=(10, 6), dpi=100, layout="constrained")
    for task, (returns, shares) in zip(runs, figure.subplots(2, len(runs), sharex="col").T, strict=True):
        for method, own in runs[task].items():
            returns.plot(*mean_curve(own, "eval/return_mean"), label=method)
        for option, colour in zip(OPTIONS, ("C6", "C7", "C8", "C9"), strict=True):
            shares.plot(*mean_curve(runs[task]["lesson"], f"share/{option}"), colour, label=option)
        returns.set(title=task, ylabel="mean greedy return", ylim=(-0.03, 1.03))
        shares.set(xlabel="thousands of frames", ylabel="share of LESSON's steps", ylim=(0, 1))
    returns.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    shares.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    print("| task | method | solved | median frame of the first reward | runs without one |\n|---|---|---|---|---|")
    runs, table = {task: {} for task in HORIZONS}, []
    for method in (*CHANGES, *FIXED):
        for task in HORIZONS:
            runs[task][method] = train(task, method, args)
            print_line(rows := [row_of(task, method, run) for run in runs[task][method]])
            table += rows
    write_scores(args.out / "exploration.csv", table)
    draw(runs, args.out / "exploration.png")


if __name__ == "__main__":
    main()
