"""Atari games with the usual preprocessing, through envpool or else ale-py."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from lightrl.config import checks
from lightrl.envs.batched import BatchedEnv, EnvList, EnvPool, Observation, Step
from lightrl.errors import UsageError, suggest


class Atari(BatchedEnv):
    """One grey frame a step. An episode is a whole game with its raw score, whatever the learner is told.

    Args:
        clip_rewards: the learner sees only the sign of each reward.
        life_loss_ends: the learner sees a lost life as a termination.
        sticky_actions: the chance that the emulator repeats the previous action (Machado et al. 2018 use 0.25).
        full_action_space: all 18 actions, not just the game's own.
        frame_skip: emulator frames in a step, of which the last two are merged.
        noops: the most idle frames with which a game starts.
        screen_size: the side of a frame.
        max_episode_steps: where a game is cut.
        backend: "envpool", "ale", or "auto" for the first of them that is installed. Only "ale" resumes mid-game.
        threads: envpool's, for each collector.
    """

    def __init__(
        self,
        game: str,
        num_envs: int,
        seed: int,
        *,
        clip_rewards: bool = True,
        life_loss_ends: bool = True,
        sticky_actions: float = 0.0,
        full_action_space: bool = False,
        frame_skip: int = 4,
        noops: int = 30,
        screen_size: int = 84,
        max_episode_steps: int = 27_000,
        backend: str = "auto",
        threads: int = 1,
    ) -> None:
        self.clip_rewards = checks.flag("clip_rewards", clip_rewards)
        self.life_loss_ends = checks.flag("life_loss_ends", life_loss_ends)
        shared: dict[str, Any] = {
            "max_episode_steps": checks.whole("max_episode_steps", max_episode_steps),
            "frame_skip": checks.whole("frame_skip", frame_skip),
            "noop_max": checks.whole("noops", noops),
            "side": checks.whole("screen_size", screen_size, 8),
            "sticky_actions": checks.fraction("sticky_actions", sticky_actions),
            "full_action_space": checks.flag("full_action_space", full_action_space),
        }
        if _choose_backend(backend) == "envpool":
            self._games = _through_envpool(game, num_envs, seed, checks.whole("threads", threads), **shared)
        else:
            self._games = _through_ale(game, num_envs, shared)
        super().__init__(num_envs, self._games.spaces.observation, self._games.spaces.action)

    def reset(self, seed: int) -> Observation:
        self._lives = np.zeros(self.num_envs, int)  # none can be lost on a game's first step
        return self._games.reset(seed)

    def step(self, actions: np.ndarray) -> Step:
        step = self._games.step(actions)
        games: Any = self._games
        lives = games.info["lives"] if isinstance(games, EnvPool) else np.array([each.lives for each in games.envs])
        ended = step.terminated | step.truncated
        lost = (lives < self._lives) & ~ended & self.life_loss_ends
        self._lives = np.where(ended, 0, lives)
        reward = np.sign(step.reward) if self.clip_rewards else step.reward
        return step._replace(learner_signal=(reward, step.terminated | lost))

    def snapshot(self) -> bytes | None:
        return None if isinstance(self._games, EnvPool) else super().snapshot()

    def close(self) -> None:
        self._games.close()


def _choose_backend(backend: str) -> str:
    packages = {"envpool": "envpool", "ale": "ale_py"}
    wanted = list(packages) if checks.one_of("backend", backend, ("auto", *packages)) == "auto" else [backend]
    for name in wanted:
        if find_spec(packages[name]):
            return name
    commands = " or ".join(f"pip install {packages[name].replace('_', '-')}" for name in wanted)
    raise UsageError(f"Atari needs an emulator, as in lightrl's envpool and atari extras. Install one with: {commands}")


def _through_envpool(
    game: str, num_envs: int, seed: int, threads: int, *, side: int, sticky_actions: float, **settings: Any
) -> BatchedEnv:
    import envpool
    from envpool.atari.registration import atari_game_list

    task = _find_game(game, atari_game_list)[0] + "-v5"
    settings |= {"img_height": side, "img_width": side, "repeat_action_probability": sticky_actions, "stack_num": 1}
    return EnvPool(envpool.make(task, "gymnasium", num_envs=num_envs, num_threads=threads, seed=seed, **settings))


def _through_ale(game: str, num_envs: int, settings: Mapping[str, Any]) -> BatchedEnv:
    from ale_py import roms

    from lightrl.envs.ale_game import AleGame

    rom = _find_game(game, roms.get_all_rom_ids())[1]
    return EnvList([AleGame(rom, **settings) for _ in range(num_envs)])


def _find_game(game: str, roms: list[str]) -> tuple[str, str]:
    """Its name as in "MsPacman" and as in "ms_pacman", from either."""
    names = {rom.title().replace("_", ""): rom for rom in roms}
    for name, rom in names.items():
        if name.lower() == re.sub(r"-v5$|_", "", game).lower():
            return name, rom
    raise UsageError(f"There is no Atari game {game!r}. {suggest(game, names)}")
