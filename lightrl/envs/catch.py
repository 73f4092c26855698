"""Catch: about the smallest task that has to be seen."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from lightrl.aliases import Info

SIDE, BALL, PADDLE, STRIDE = 16, 2, 4, 2


class Catch(gym.Env):
    """A ball falls for six steps. The paddle goes left, nowhere or right. A catch pays 1, a miss -1."""

    def __init__(self) -> None:
        self.observation_space = Box(0, 255, (SIDE, SIDE), np.uint8)
        self.action_space = Discrete(3)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.row, self.column = 0, int(self.np_random.integers(SIDE - BALL + 1))
        self.paddle = STRIDE * int(self.np_random.integers((SIDE - PADDLE) // STRIDE + 1))
        return self._picture(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        self.paddle = min(max(self.paddle + STRIDE * (int(action) - 1), 0), SIDE - PADDLE)
        self.row += STRIDE
        landed, caught = self.row == SIDE - 2 * BALL, self.paddle - BALL < self.column < self.paddle + PADDLE
        reward = 1.0 if caught else -1.0
        return self._picture(), reward if landed else 0.0, landed, False, {"is_success": caught}

    def _picture(self) -> np.ndarray:
        picture = np.zeros((SIDE, SIDE), np.uint8)
        picture[self.row : self.row + BALL, self.column : self.column + BALL] = 255
        picture[-BALL:, self.paddle : self.paddle + PADDLE] = 255
        return picture
