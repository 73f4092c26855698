"""Classic control with the velocities hidden, which takes memory to solve."""

from typing import Any

import gymnasium as gym
import numpy as np


class KeepEntries(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, entries: list[int]) -> None:
        super().__init__(env)
        space = env.observation_space
        assert isinstance(space, gym.spaces.Box)
        self.entries = entries
        self.observation_space = gym.spaces.Box(space.low[entries], space.high[entries])

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self.entries]


def cartpole_without_velocity(**kwargs: Any) -> gym.Env:
    """CartPole-v1, showing the cart's position and the pole's angle."""
    return KeepEntries(gym.make("CartPole-v1", **kwargs), [0, 2])


def pendulum_without_velocity(**kwargs: Any) -> gym.Env:
    """Pendulum-v1, showing the cosine and sine of the angle."""
    return KeepEntries(gym.make("Pendulum-v1", **kwargs), [0, 1])
