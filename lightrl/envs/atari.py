"""Atari games with the usual preprocessing, through envpool or else ale-py."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from lightrl import checks
from lightrl.envs.batched import BatchedEnv, EnvPool, GymVector, Sight, Step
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
        backend: "envpool", "ale", or "auto" for the first of them that is installed.
        threads: the emulator's, for each collector.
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
        steps = checks.whole("max_episode_steps", max_episode_steps)
        shared = {
            "num_envs": num_envs,
            "num_threads": checks.whole("threads", threads),
            "stack_num": 1,
            "frame_skip": checks.whole("frame_skip", frame_skip),
            "noop_max": checks.whole("noops", noops),
            "img_height": (side := checks.whole("screen_size", screen_size, 8)),
            "img_width": side,
            "repeat_action_probability": checks.fraction("sticky_actions", sticky_actions),
            "full_action_space": checks.flag("full_action_space", full_action_space),
        }
        open_games = _through_envpool if _choose_backend(backend) == "envpool" else _through_ale
        self._games = open_games(game, seed, steps, shared)
        super().__init__(num_envs, self._games.spaces.observation, self._games.spaces.action)

    def reset(self, seed: int) -> Sight:
        self._lives = np.zeros(self.num_envs, int)  # none can be lost on a game's first step
        return self._games.reset(seed)

    def step(self, actions: np.ndarray) -> Step:
        step = self._games.step(actions)
        lives, ended = self._games.info["lives"], step.terminated | step.truncated
        lost = (lives < self._lives) & ~ended & self.life_loss_ends
        self._lives = np.where(ended, 0, lives)
        reward = np.sign(step.reward) if self.clip_rewards else step.reward
        return step._replace(lesson=(reward, step.terminated | lost))

    def snapshot(self) -> None:
        return None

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


def _through_envpool(game: str, seed: int, steps: int, settings: Mapping[str, Any]) -> GymVector:
    import envpool
    from envpool.atari.registration import atari_game_list

    task = _find_game(game, atari_game_list)[0] + "-v5"
    return EnvPool(envpool.make(task, env_type="gymnasium", seed=seed, max_episode_steps=steps, **settings))


def _through_ale(game: str, seed: int, steps: int, settings: Mapping[str, Any]) -> GymVector:
    from ale_py import roms
    from ale_py.vector_env import AtariVectorEnv

    rom = _find_game(game, roms.get_all_rom_ids())[1]
    own = {**settings, "reward_clipping": False, "autoreset_mode": "SameStep"}
    skip = own.pop("frame_skip")
    return GymVector(AtariVectorEnv(rom, frameskip=skip, max_num_frames_per_episode=steps * skip, **own))


def _find_game(game: str, roms: list[str]) -> tuple[str, str]:
    """Its name as in "MsPacman" and as in "ms_pacman", from either."""
    names = {rom.title().replace("_", ""): rom for rom in roms}
    for name, rom in names.items():
        if name.lower() == re.sub(r"-v5$|_", "", game).lower():
            return name, rom
    raise UsageError(f"There is no Atari game {game!r}. {suggest(game, names)}")
