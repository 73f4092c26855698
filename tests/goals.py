"""Tasks with goals."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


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


class Walk(gym.Env):
    """Six steps along a line, towards a goal that is out of reach. With a `form`, moving right costs 0.25.

    `form` is the only one in which `compute_reward` takes its arguments.
    """

    observation_space = Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Box(-200, 200, (2,))))
    action_space, goal = Discrete(2), np.float32([20, 0])

    def __init__(self, form=None):
        self.form, self.tolerance = form, 0.5

    def set_tolerance(self, tolerance):
        self.tolerance = tolerance

    def widen(self):
        self.tolerance += 1

    def reset(self, *, seed=None, options=None):
        self.place, self.time = np.zeros(2, np.float32), 0
        return self._seen(), {}

    def _seen(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def step(self, action):
        self.place, self.time = self.place + np.float32([2 * action - 1, 0]), self.time + 1
        effort, is_far = 0.25 * action if self.form else 0.0, np.abs(self.place - self.goal).sum() > self.tolerance
        return self._seen(), -float(is_far) - effort, not is_far, self.time == 6, {"costs": {"effort": effort}}

    def compute_reward(self, achieved, desired, info):
        if self.form == "tensors":
            return -(torch.norm(achieved - desired, dim=1) > self.tolerance).float() - info["costs"]["effort"]
        if self.form in ("dicts", "arrays"):
            effort = info["costs"]["effort"] if self.form == "arrays" else [each["costs"]["effort"] for each in info]
            return -(np.linalg.norm(achieved - desired, axis=1) > self.tolerance).astype(float) - effort
        effort = float(info["costs"]["effort"]) if self.form else 0.0
        return -float(np.linalg.norm(achieved - desired) > self.tolerance) - effort
