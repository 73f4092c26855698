"""MiniGrid, with observations that a network can read."""

from typing import Any, SupportsFloat

import gymnasium as gym

from lightrl.aliases import Info
from lightrl.config import checks
from lightrl.errors import UsageError, suggest

_MISSION_WORDS = 24  # LockedRoom's, the longest, has 21


class _ReportSuccess(gym.Wrapper):
    def step(self, action: int) -> tuple[object, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"is_success": terminated and float(reward) > 0}


def make_minigrid(name: str, *, direction: bool = False, mission: bool | None = None, **arguments: Any) -> gym.Env:
    """The 7 x 7 x 3 view of unscaled integers; with either of the other parts, a Dict.

    Args:
        name: a MiniGrid id.
        direction: also show which way the agent faces. Without it, different places can look alike.
        mission: also show the mission, as word ids padded with 0. None shows it where it varies.
        **arguments: for `gymnasium.make`, such as `max_episode_steps`.
    """
    checks.installed(name, "minigrid", "minigrid")
    from minigrid.wrappers import DictObservationSpaceWrapper, ImgObsWrapper

    if name not in gym.registry:
        raise UsageError(f"There is no environment {name!r}. {suggest(name, gym.registry)}")
    try:
        env: Any = gym.make(name, disable_env_checker=True, **arguments)
    except TypeError as error:
        raise UsageError(f"{name} does not take these arguments: {str(error).partition(' was raised')[0]}.") from error
    varies = env.observation_space["mission"].ordered_placeholders is not None
    env = _ReportSuccess(env)
    parts = ["image", "direction"] if checks.flag("direction", direction) else ["image"]
    if varies if mission is None else checks.flag("mission", mission):
        env, parts = DictObservationSpaceWrapper(env, _MISSION_WORDS), [*parts, "mission"]
    return gym.wrappers.FilterObservation(env, parts) if len(parts) > 1 else ImgObsWrapper(env)
