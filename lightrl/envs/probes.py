"""Tiny environments whose true values are known. Each isolates one thing that an algorithm can get wrong.

With `continuous=True` the action is one number from -1 to 1, and its sign stands for the choice of 0 or 1.
"""

import gymnasium as gym
import numpy as np

from lightrl.aliases import Info


class _Probe(gym.Env):
    length = 1
    width = 1
    ends_by_time_limit = False

    def __init__(self, continuous: bool = False) -> None:
        self.observation_space = gym.spaces.Box(-1.0, 1.0, (self.width,), np.float32)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32) if continuous else gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.time = 0
        self.cue = 2.0 * float(self.np_random.integers(2)) - 1.0
        return np.array(self.observe(), np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        direction = float(action[0]) if isinstance(self.action_space, gym.spaces.Box) else 2.0 * float(action) - 1.0
        reward = self.pay(direction)
        self.time += 1
        ended = self.time == self.length
        limit = self.ends_by_time_limit
        return np.array(self.observe(), np.float32), reward, ended and not limit, ended and limit, {}

    def observe(self) -> list[float]:
        return [1.0]

    def pay(self, direction: float) -> float:
        return 1.0


class ConstantReward(_Probe):
    """One step that pays 1. The value is 1."""


class DelayedReward(_Probe):
    """Three steps, shown one-hot; the last pays 1. The first state's value is gamma squared."""

    length = width = 3

    def observe(self) -> list[float]:
        return [float(self.time == step) for step in range(self.width)]

    def pay(self, direction: float) -> float:
        return float(self.time == self.length - 1)


class TimeLimited(_Probe):
    """Pays 1 for ever, but is cut after five steps. The value is 1 / (1 - gamma) only if the cut bootstraps."""

    length = 5
    ends_by_time_limit = True


class MatchCue(_Probe):
    """One step: pays 1 for moving in the direction shown, -1 for the other. The best return is 1."""

    def observe(self) -> list[float]:
        return [self.cue]

    def pay(self, direction: float) -> float:
        return self.cue * direction


class RememberCue(_Probe):
    """Shows a direction at step 0 and asks for it at step 5. The best return is 1; without memory it is 0."""

    length = 6
    width = 2

    def observe(self) -> list[float]:
        return [self.cue if self.time == 0 else 0.0, float(self.time == self.length - 1)]

    def pay(self, direction: float) -> float:
        return self.cue * direction if self.time == self.length - 1 else 0.0
