"""Untouched defaults on one task in three sets of units. A second call does only what is missing.

python benchmarks/units.py --out runs/units [METHOD...]
"""

import argparse
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from lightrl import Engine, Env, Recipe
from lightrl.algorithms import METHODS
from lightrl.experiments import sweep

# What temperatures are multiplied by, what is then added to them, and what costs are multiplied by.
UNITS = {"plain": (1.0, 0.0, 1.0), "large": (1000.0, 273_150.0, 1000.0), "small": (0.001, 0.0, 0.001)}
FRAMES = {"ppo": 30_000, "dqn": 12_000, "c51": 12_000, "sac": 3000, "td3": 3000}
LEVELS, EPISODES = 5, 100


class Thermostat(gym.Env):
    """Keep a room at the wanted temperature for 48 steps. The radiator is slow, and the weather drifts."""

    observation_space = Box(-np.inf, np.inf, (4,))

    def __init__(self, units: str = "plain", discrete: bool = False) -> None:
        self.scale, self.shift, self.price = UNITS[units]
        self.discrete, self.action_space = discrete, Discrete(LEVELS) if discrete else Box(0, 1, (1,))

    def observe(self) -> np.ndarray:
        temperatures = np.array([self.room, self.radiator, self.outside, self.wanted])
        return np.float32(self.scale * temperatures + self.shift)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.outside, self.wanted = self.np_random.uniform((14, -5, 17), (24, 12, 23))
        self.radiator, self.time = self.room, 0
        return self.observe(), {}

    def step(self, action):
        power = action / (LEVELS - 1) if self.discrete else float(action[0])
        flow = 0.3 * (self.radiator - self.room)
        self.radiator += 16 * power - flow
        self.room += 0.25 * flow + 0.1 * (self.outside - self.room)
        self.outside += self.np_random.normal(0, 0.3)
        self.time += 1
        cost = abs(self.room - self.wanted) + 0.2 * power
        return self.observe(), -self.price * cost, False, self.time == 48, {}


def scores(method: str, units: str, seeds: int, jobs: int, out: Path) -> np.ndarray:
    """In the plain units."""
    discrete = METHODS[method].capabilities.actions == "discrete"
    frames = FRAMES.get(method, 30_000)
    engine = Engine(frames=frames, eval_every=frames, eval_episodes=EPISODES, checkpoint_every=None, threads=1)
    recipe = Recipe(METHODS[method](), Env(f"{__file__}:Thermostat", units=units, discrete=discrete), engine)
    runs = sweep(recipe, seeds=seeds, parallel=jobs, out=out / f"{method}-{units}", console=False)
    return np.array([run["score"] for run in runs]) / UNITS[units][2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("methods", nargs="*", default=list(FRAMES))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args, is_met = parser.parse_args(), True
    print("| method |", " | ".join(UNITS), "|\n" + "|---" * (1 + len(UNITS)) + "|")
    for method in args.methods:
        table = np.array([scores(method, units, args.seeds, args.jobs, args.out) for units in UNITS])
        print(f"| {method} |", " | ".join(", ".join(f"{each:.1f}" for each in row) for row in table), "|", flush=True)
        is_met &= np.ptp(table.mean(1)) <= np.ptp(table, axis=1).max()  # the units move it no more than a seed does
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
