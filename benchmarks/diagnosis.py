"""How many planted mistakes are named, and how many healthy runs get a finding. A second call does what is missing.

pip install ".[benchmarks,digits,pettingzoo]"
python benchmarks/diagnosis.py planted --out runs/planted
python benchmarks/diagnosis.py healthy --out runs/healthy
"""

import argparse
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from lightrl import Engine, Env, Recipe
from lightrl.algorithms import DQN, PPO, SAC
from lightrl.diagnosis import diagnose
from lightrl.envs.checker import check
from lightrl.experiments import sweep
from lightrl.exploration import EpsilonGreedy

TASKS = ("InvertedPendulum-v5", "Reacher-v5")  # no rule was tuned on these
IN_THE_TASK = ("blind", "unpaid", "deaf", "reused array", "limit terminates", "state survives", "clock survives")
RAW = {"normalize_rewards": False, "normalize_observations": False}
IN_SETTINGS = {"fast": {"lr": 0.3}, "slow": {"lr": 1e-7}, "myopic": {"gamma": 0.0}, "raw units": RAW}
METHODS = {  # each with its frames, and the mistakes that only it can make
    "ppo": (PPO, 24_000, {"greedy": {"initial_std": 0.01}}),
    "dqn": (
        DQN,
        16_000,
        {"greedy": {"exploration": EpsilonGreedy(0.0)}, "no target": {"target_every": 1, "n_step": 1, "lr": 0.01}},
    ),
    "sac": (
        partial(SAC, hidden=(64, 64), batch_size=128),
        5000,
        {"noisy": {"temperature": 50, "learn_temperature": False}, "no target": {"tau": 1.0, "n_step": 1, "lr": 0.01}},
    ),
}
SOLVED_BY_DEFAULTS = [
    (PPO, "CartPole-v1", 50_000),
    (PPO, "Acrobot-v1", 60_000),
    (PPO, "InvertedPendulum-v5", 50_000),
    (PPO, "Blackjack-v1", 40_000),
    (PPO, "MiniGrid-Empty-5x5-v0", 30_000),
    (PPO, "Reacher-v5", 100_000),
    (PPO, "Pendulum-v1", 200_000),
    (DQN, "FrozenLake-v1", 60_000),
    (DQN, "Taxi-v4", 60_000),
    (DQN, "Acrobot-v1", 60_000),
    (DQN, "LunarLander-v3", 100_000),
    (SAC, "Pendulum-v1", 6000),
    (SAC, "InvertedPendulum-v5", 6000),
]
QUICK_RECIPES = (
    *(f"cartpole_{name}" for name in ("ppo", "a2c", "vpg", "impala", "cmaes", "cem", "openaies", "dqn")),
    *("cartpole_recurrent_ppo", "acrobot_ppo", "pendulum_ddpg", "pendulum_td3", "pendulum_sac", "cue_drqn"),
    *("digits_vae", "harlow_a3c", "minigrid_epsilon_greedy", "minigrid_lesson", "tictactoe_ippo"),
)


class Planted(gym.Wrapper):
    """Episodes last at most 50 steps. With "raw units", rewards and observations are a thousand times as large."""

    def __init__(self, task: str, mistake: str = "", discrete: bool = False) -> None:
        env = gym.make(task, max_episode_steps=-1, disable_env_checker=True)
        super().__init__(gym.wrappers.DiscretizeAction(env, 5) if discrete else env)
        self.mistake, self.unit, self.time = mistake, 1000 if mistake == "raw units" else 1, 0
        self.seen = None

    def show(self, observation: np.ndarray) -> np.ndarray:
        if self.mistake == "reused array" and self.seen is not None:
            self.seen[:] = observation
        else:
            self.seen = observation * self.unit * (self.mistake != "blind")
        return self.seen

    def reset(self, *, seed=None, options=None):
        self.time *= self.mistake == "clock survives"
        if self.mistake == "state survives" and self.seen is not None:
            return self.seen.copy(), {}
        return self.show(self.env.reset(seed=seed)[0]), {}

    def step(self, action):
        observation, reward, terminated, _, _ = self.env.step(action * (self.mistake != "deaf"))
        self.time += 1
        is_late, ends = self.time >= 50, self.mistake == "limit terminates"
        reward = float(reward) * self.unit * (self.mistake != "unpaid")
        return self.show(observation), reward, terminated or (is_late and ends), is_late and not ends, {}


def planted(out: Path) -> None:
    recipes, problems = {}, {}
    for task in TASKS:
        for method, (make, frames, own) in METHODS.items():
            mistakes = {name: {} for name in ("none", *IN_THE_TASK * (method == "ppo"))} | IN_SETTINGS | own
            for mistake, settings in mistakes.items():
                env = Env(Planted, task=task, mistake=mistake, discrete=method == "dqn")
                name = f"{task},{method},{mistake.replace(' ', '_')}"
                recipes[name] = Recipe(make(**settings), env, Engine(frames=frames, checkpoint_every=None))
                problems[name] = list(check(env).problems) if mistake in (*IN_THE_TASK, "none") else []
    print("| task | method | mistake | return | check | fit |\n" + "|---" * 6 + "|")
    for run in sweep(recipes, out=out, seeds=1, console=False):
        name, signs = run["setting"], [each["sign"] for each in diagnose(run["folder"])]
        cells = [*name.split(","), f"{run['score']:.4g}", ", ".join(problems[name]), ", ".join(signs)]
        print("|", " | ".join(cells), "|")


def healthy(out: Path) -> None:
    recipes: dict = {name: name for name in QUICK_RECIPES}
    for method, task, frames in SOLVED_BY_DEFAULTS:
        recipes[f"{method.__name__}-{task}"] = Recipe(method(), task, Engine(frames=frames, checkpoint_every=None))
    print("| run | score | findings |\n" + "|---" * 3 + "|")
    for run in sweep(recipes, out=out, seeds=1, console=False):
        findings = run["error"] or " ".join(f"{each['sign']}: {each['evidence']}" for each in diagnose(run["folder"]))
        print(f"| {run['setting']} | {run['score'] or 0:.4g} | {findings} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=("planted", "healthy"))
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    {"planted": planted, "healthy": healthy}[args.which](args.out)
