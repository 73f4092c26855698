"""A task with goals."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary


class BitFlipping(gym.Env):
    """Each step costs 1 until the bits match the goal. It has no `compute_terminated`."""

    def __init__(self, bits=15, ends=True):
        self.bits, self.ends, self.action_space = bits, ends, Discrete(bits)
        self.observation_space = Dict(
            dict.fromkeys(("observation", "achieved_goal", "desired_goal"), MultiBinary(bits))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.state, self.goal), self.time = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8), 0
        return self._seen(), {}

    def _seen(self):
        return {"observation": self.state.copy(), "achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def step(self, action):
        self.state[action] ^= 1
        self.time += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self._seen(), reward, self.ends and reward == 0, self.time == self.bits, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).astype(float)
