"""One Atari game straight on ale-py's emulator. Unlike its vector environment, this can be saved mid-game."""

import ale_py
import gymnasium as gym
import numpy as np
from ale_py import roms

from lightrl.aliases import Info, StateDict

_FIRE = ale_py.Action.FIRE.value


class AleGame(gym.Env):
    """The preprocessing of Mnih et al. (2015), with the settings that envpool has."""

    fire_after_life_loss = True

    def __init__(
        self,
        rom: str,
        *,
        max_episode_steps: int,
        frame_skip: int,
        noop_max: int,
        side: int,
        sticky_actions: float,
        full_action_space: bool,
        fire_after_life_loss: bool,
    ) -> None:
        self.fire_after_life_loss = fire_after_life_loss
        self.rom, self.max_episode_steps, self.frame_skip, self.noop_max = rom, max_episode_steps, frame_skip, noop_max
        self.sticky_actions, self.ale = sticky_actions, _emulator(rom)
        actions = self.ale.getLegalActionSet() if full_action_space else self.ale.getMinimalActionSet()
        self.actions = [action.value for action in actions]
        self.action_space = gym.spaces.Discrete(len(self.actions))
        self.observation_space = gym.spaces.Box(0, 255, (1, side, side), np.uint8)
        height, width = self.ale.getScreenDims()
        self._rows, self._columns = _area_weights(height, side), _area_weights(width, side).T
        self.steps = self.held = self.lives = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.ale.reset_game()
        for _ in range(self.np_random.integers(self.noop_max)):
            self.ale.act(ale_py.Action.NOOP)
        if _FIRE in self.actions:
            self.ale.act(ale_py.Action.FIRE)
        self.steps, self.held, self.lives = 0, ale_py.Action.NOOP.value, self.ale.lives()
        return self._shrink(self.ale.getScreenGrayscale()), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        lives = self.lives
        observation, reward, over, cut, info = self._step(self.actions[action])
        if self.fire_after_life_loss and self.lives < lives and not (over or cut) and _FIRE in self.actions:
            observation, more, over, cut, info = self._step(_FIRE)
            reward += more
        return observation, reward, over, cut, info

    def _step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        reward, screens = 0.0, []
        for frames_left in reversed(range(self.frame_skip)):
            if not self.sticky_actions or self.np_random.random() >= self.sticky_actions:  # ALE's own is not saved
                self.held = action
            reward += self.ale.act(self.held)
            over = self.ale.game_over(with_truncation=False)
            if over or frames_left < 2:
                screens.append(self.ale.getScreenGrayscale())
            if over:
                break
        self.steps, self.lives = self.steps + 1, self.ale.lives()
        return self._shrink(np.maximum(screens[0], screens[-1])), reward, over, self.steps >= self.max_episode_steps, {}

    def _shrink(self, screen: np.ndarray) -> np.ndarray:
        return np.rint(self._rows @ screen.astype(np.float32) @ self._columns).astype(np.uint8)[None]

    def __getstate__(self) -> StateDict:
        return vars(self) | {"ale": self.ale.cloneState(include_rng=True)}

    def __setstate__(self, state: StateDict) -> None:
        vars(self).update(state, ale=_emulator(state["rom"]))
        self.ale.restoreState(state["ale"])


def _emulator(rom: str) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.setFloat("repeat_action_probability", 0.0)
    ale.setInt("random_seed", 0)  # all chance comes from the environment's own generator
    ale.loadROM(str(roms.get_rom_path(rom)))
    return ale


def _area_weights(pixels: int, side: int) -> np.ndarray:
    """[side, pixels]: the share of each new pixel that each old one covers."""
    edges, old = np.linspace(0, pixels, side + 1)[:, None], np.arange(pixels)
    overlap = (np.minimum(edges[1:], old + 1) - np.maximum(edges[:-1], old)).clip(0)
    return (overlap * side / pixels).astype(np.float32)
