"""Atari games with the usual preprocessing, through envpool or else ale-py."""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import numpy as np

from lightrl.aliases import Info, Settings
from lightrl.config import checks
from lightrl.envs.access import EnvRequest
from lightrl.envs.batched import BatchedEnv, EnvList, EnvPool
from lightrl.envs.step import Observation, Step
from lightrl.errors import UsageError, suggest
from lightrl.runtime import notes

EVALUATION_EPSILON = 0.001  # Rainbow's and Dopamine's
_FIRE = 1  # its place in every set of actions that has it
_WITHOUT_FIRE = (
    *("asterix", "crazy_climber", "freeway", "frogger", "journey_escape", "koolaid", "kung_fu_master", "lost_luggage"),
    *("ms_pacman", "pacman", "skiing", "surround", "tutankham"),
)
_FOR_TWO_PLAYERS = {"combat", "joust", "maze_craze", "warlords"}  # the emulator exits on loading them


def parse_id(source: str) -> tuple[str, Settings] | None:
    """The game, and the settings that its id implies, if it is one of ours or one that other trainers use."""
    if source.startswith("atari:") and not re.search(r"-v[04]$|ALE/", source):
        return source.removeprefix("atari:"), {}
    source = source.removeprefix("atari:")
    if found := re.fullmatch(r"ALE/(\w+)-v5", source):
        return found[1], {"sticky_actions": 0.25}
    if found := re.fullmatch(r"([A-Za-z0-9]+)(?:NoFrameskip|Deterministic)-v([04])", source):
        return found[1], {"sticky_actions": 0.25 if found[2] == "0" else 0.0}
    return None


class Atari(BatchedEnv):
    """One grey frame a step. An episode is a whole game with its raw score, whatever the learner is told.

    Args:
        clip_rewards: the learner sees only the sign of each reward.
        life_loss_ends: the learner sees a lost life as a termination.
        fire_after_life_loss: take one more step after a lost life, on FIRE, which some games wait for.
        sticky_actions: the chance that the emulator repeats the previous action (Machado et al. 2018 use 0.25).
        full_action_space: all 18 actions, not just the game's own.
        frame_skip: emulator frames in a step, of which the last two are merged.
        noops: the most idle frames with which a game starts.
        screen_size: the side of a frame.
        max_episode_steps: where a game is cut.
        backend: "envpool", "ale", or "auto" for the first of them that is installed. Only "ale" resumes mid-game.
        threads: envpool's, for each collector.
        repeat_action_probability, frameskip: Gymnasium's names for `sticky_actions` and `frame_skip`.
        obs_type: only "grayscale".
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
        fire_after_life_loss: bool = True,
        repeat_action_probability: float | None = None,
        frameskip: int | None = None,
        obs_type: str = "grayscale",
    ) -> None:
        if obs_type != "grayscale":
            raise UsageError(
                f"lightrl's Atari is grey. For obs_type={obs_type!r}, use the raw game ale_py:ALE/{game}-v5."
            )
        sticky_actions = sticky_actions if repeat_action_probability is None else repeat_action_probability
        frame_skip = frame_skip if frameskip is None else frameskip
        self.clip_rewards = checks.flag("clip_rewards", clip_rewards)
        self.life_loss_ends = checks.flag("life_loss_ends", life_loss_ends)
        shared: Settings = {
            "max_episode_steps": checks.whole("max_episode_steps", max_episode_steps),
            "frame_skip": checks.whole("frame_skip", frame_skip),
            "noop_max": checks.whole("noops", noops),
            "side": checks.whole("screen_size", screen_size, 8),
            "sticky_actions": checks.fraction("sticky_actions", sticky_actions),
            "full_action_space": checks.flag("full_action_space", full_action_space),
            "fire_after_life_loss": checks.flag("fire_after_life_loss", fire_after_life_loss),
        }
        if _choose_backend(backend) == "envpool":
            self._games = _through_envpool(game, num_envs, seed, checks.whole("threads", threads), **shared)
        else:
            if threads != 1:
                notes.warn("threads", "env.threads has no effect with the ale backend.")
            self._games = _through_ale(game, num_envs, shared)
        super().__init__(num_envs, self._games.spaces.observation, self._games.spaces.action)

    def reset(self, seed: int) -> Observation:
        self._lives = np.zeros(self.num_envs, int)  # none can be lost on a game's first step
        return self._games.reset(seed)

    def step(self, actions: np.ndarray) -> Step:
        self._games.info_keys = self.info_keys
        step = self._games.step(actions)
        games: Any = self._games
        lives = games.info["lives"] if isinstance(games, EnvPool) else np.array([each.lives for each in games.envs])
        ended = step.terminated | step.truncated
        lost = (lives < self._lives) & ~ended & self.life_loss_ends
        self._lives = np.where(ended, 0, lives)
        reward = np.sign(step.reward) if self.clip_rewards else step.reward
        for row, metrics in step.metrics.items():
            metrics["stalled"] = float(step.truncated[row] and not step.terminated[row])
        return step._replace(learner_signal=(reward, step.terminated | lost))

    def ask(self, request: EnvRequest) -> list[object]:
        return request.apply([[self]]) if request.name in vars(self) else self._games.ask(request)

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

    rom, serves = _find_game(game, atari_game_list), settings.pop("fire_after_life_loss")
    task = "".join(word.capitalize() for word in rom.split("_")) + "-v5"
    settings |= {"img_height": side, "img_width": side, "repeat_action_probability": sticky_actions, "stack_num": 1}
    pool = envpool.make(task, "gymnasium", num_envs=num_envs, num_threads=threads, seed=seed, **settings)
    has_fire = settings["full_action_space"] or rom not in _WITHOUT_FIRE
    return _ServingPool(pool) if serves and has_fire else EnvPool(pool)


class _ServingPool(EnvPool):
    """Presses FIRE after a lost life."""

    def _reset_all(self, seed: int) -> tuple[np.ndarray, Info]:
        self._lives = np.zeros(self.num_envs, int)
        return super()._reset_all(seed)

    def _step_all(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        pool: Any = self.env
        observation, reward, terminated, truncated, info = pool.step(actions)
        rows = np.flatnonzero((info["lives"] < self._lives) & ~(terminated | truncated))
        if len(rows):
            seen, more, over, cut, after = pool.step(np.full(len(rows), _FIRE), rows)
            rows = after["env_id"]
            observation[rows], terminated[rows], truncated[rows], info["lives"][rows] = seen, over, cut, after["lives"]
            reward[rows] += more
        self._lives = np.where(terminated | truncated, 0, info["lives"])
        return observation, reward, terminated, truncated, info


def _through_ale(game: str, num_envs: int, settings: Settings) -> BatchedEnv:
    from ale_py import roms

    from lightrl.envs.ale_game import AleGame

    rom = _find_game(game, set(roms.get_all_rom_ids()) - _FOR_TWO_PLAYERS)
    return EnvList([AleGame(rom, **settings) for _ in range(num_envs)])


def _find_game(game: str, roms: Iterable[str]) -> str:
    """Its name as in "ms_pacman", from that or from "MsPacman"."""
    names = {rom.title().replace("_", ""): rom for rom in roms}
    for name, rom in names.items():
        if name.lower() == re.sub(r"-v5$|_", "", game).lower():
            return rom
    raise UsageError(f"There is no Atari game {game!r}. {suggest(game, names)}")
