"""Matching an environment to a data set: the part of the observation that was logged, and the time limit."""

from contextlib import closing, suppress

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from lightrl.aliases import Settings
from lightrl.envs.actions import nest, walk
from lightrl.envs.factory import Env
from lightrl.envs.minigrid import make_minigrid
from lightrl.envs.spaces import Spaces, follow_path
from lightrl.errors import UsageError
from lightrl.runtime.seeding import fork_rng

_LIMITS = ("_max_episode_steps", "max_episode_steps", "max_episode_length", "max_steps")
_LONGEST_PLAY = 2000


class LoggedPart(gym.ObservationWrapper):
    """Keeps those parts of the observation that `like` has, in its order."""

    def __init__(self, env: gym.Env, like: gym.Space) -> None:
        super().__init__(env)
        own = dict(walk(env.observation_space))
        self._paths = [path for path, _ in walk(like)]
        for path, part in walk(like):
            found = own.get(path)
            if not (found == part or (isinstance(found, Box) and isinstance(part, Box) and found.shape == part.shape)):
                raise UsageError(f"The observation has no {part} at {path}.")
        self.observation_space = like

    def observation(self, observation: object) -> object:
        return nest(self.observation_space, (follow_path(observation, path) for path in self._paths))


def seen_as(env: Env, spaces: Spaces) -> Env:
    """The environment with only the parts of its observation that these spaces have, where that makes it fit."""
    if getattr(env.target, "func", None) is make_minigrid and not env.wrappers:  # which chooses among the parts itself
        has = set(spaces.observation.spaces) if isinstance(spaces.observation, Dict) else set()
        parts: Settings = {"direction": "direction" in has or has == {"image"}, "mission": "mission" in has}
        env = Env(**parts | env.settings)
    if spaces.on_device or not isinstance(spaces.observation, Dict | Tuple):
        return env
    for candidate in env, env.wrap(LoggedPart, like=spaces.observation):
        with suppress(UsageError), fork_rng(0), closing(candidate.probe(spaces)) as envs:
            if list(envs.spaces.read_like(spaces).observations.leaves) == list(spaces.observations.leaves):
                return candidate
    return env


def time_limit(env: Env, spaces: Spaces) -> int | None:
    """The step at which random play is cut. If that always ends sooner, the limit that it declares, if any."""
    with fork_rng(0), closing(env.probe(spaces)) as envs:
        seen, rng, length = envs.reset(0), np.random.default_rng(0), 0
        for _ in range(0 if envs.spaces.on_device else _LONGEST_PLAY):
            step = envs.step(spaces.actions.to_env(spaces.actions.random(envs.num_envs, seen.mask, rng)))
            seen = step.observation
            if step.valid is None or step.valid[0]:
                length += 1
            if step.terminated[0]:
                length = 0
            elif step.truncated[0]:
                return length
        for holder in (*envs.layers(), env.target):
            for limit in (getattr(holder, name, None) for name in _LIMITS):
                if isinstance(limit, int | float) and 1 <= limit < np.inf:
                    return int(limit)
    return None
