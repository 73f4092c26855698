"""RL-squared (Duan et al. 2016; Wang et al. 2016): several episodes of one task as one, which memory spans."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from lightrl.aliases import Info
from lightrl.config import checks
from lightrl.envs.actions import MASK_KEY

Draw = Callable[[gym.Env, np.random.Generator], object]
_FLAG = "new_episode"


class RL2(gym.Wrapper):
    """A wrapper that plays each task that it draws several times. It reports their `episode_returns` in order.

    The observation gains a number that is 1 as each inner episode starts: the last entry of a flat float Box, and
    otherwise the key `new_episode` of a Dict.

    Args:
        episodes: of each task.
        draw: sets a new task: a function of the environment and a NumPy generator, or the name of a method that takes
            nothing. Without it, the task is whatever `reset` draws, and all its episodes are reset with one seed.
    """

    def __init__(self, env: gym.Env, episodes: int = 2, draw: Draw | str | None = None) -> None:
        super().__init__(env)
        self.episodes, self.draw, space = checks.whole("episodes", episodes), draw, env.observation_space
        self._rng = np.random.default_rng()
        if isinstance(space, Box) and len(space.shape) == 1 and space.dtype.kind == "f":
            low, high = (np.append(bound, end).astype(space.dtype) for bound, end in ((space.low, 0), (space.high, 1)))
            self.observation_space = Box(low, high, dtype=space.dtype.type)
        else:
            parts = space.spaces if isinstance(space, Dict) else {"observation": space}
            self.observation_space = Dict({**parts, _FLAG: Box(0, 1, (1,))})

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[object, Info]:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._seed, self._options, self._returns = int(self._rng.integers(2**31)), options, [0.0]
        if self.draw is None:
            return self._begin(self._seed)
        self.env.unwrapped.np_random = np.random.default_rng(self._seed)  # which a method is likely to draw from
        if isinstance(self.draw, str):
            self.env.get_wrapper_attr(self.draw)()
        else:
            self.draw(self.env, self._rng)
        return self._begin(int(self._rng.integers(2**31)))

    def _begin(self, seed: int | None) -> tuple[object, Info]:
        observation, info = self.env.reset(seed=seed, options=self._options)
        return self._flagged(observation, 1.0), info

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._returns[-1] += float(reward)
        if (terminated or truncated) and len(self._returns) < self.episodes:
            self._returns.append(0.0)
            last = dict(info)
            observation, first = self._begin(self._seed if self.draw is None else None)
            mask = {MASK_KEY: first[MASK_KEY]} if MASK_KEY in first else {}
            return observation, reward, False, False, first | last | mask
        if terminated or truncated:
            info = info | {"metrics": {**info.get("metrics", {}), "episode_returns": self._returns}}
        return self._flagged(observation, 0.0), reward, terminated, truncated, info

    def _flagged(self, observation: Any, flag: float) -> object:
        if isinstance(self.observation_space, Box):
            return np.append(observation, flag).astype(self.observation_space.dtype)
        parts = observation if isinstance(self.env.observation_space, Dict) else {"observation": observation}
        return {**parts, _FLAG: np.array([flag], np.float32)}
