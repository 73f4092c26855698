"""A plain function as a policy. It sees observations, and gives actions, in the environment's own spaces."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from lightrl.config.setting_types import parameter_names
from lightrl.envs.actions import MASK_KEY, nest, walk
from lightrl.envs.batched import BatchedEnv, EnvList
from lightrl.envs.spaces import follow_path, named_leaves
from lightrl.envs.step import Observation, Step
from lightrl.errors import UsageError


class FunctionActor:
    """What an `Actor` is to a policy. A class is made anew for each episode, so its instances may remember.

    Args:
        function: from an observation to an action, or None for random play. It may also take an `action_mask`.
    """

    inputs = core_state = None

    def __init__(self, function: Callable[..., Any] | None, envs: BatchedEnv, first: Observation, seed: int) -> None:
        self._function, self._envs, self._seen, self._rng = function, envs, first, np.random.default_rng(seed)
        self._players = [self._new_player() for _ in range(envs.num_envs)]
        self._takes_mask = function is not None and MASK_KEY in parameter_names(self._players[0])

    def _new_player(self) -> Any:
        return self._function() if inspect.isclass(self._function) else self._function

    def act(self, *, explore: bool, epsilon: float) -> tuple[np.ndarray]:
        codec, count = self._envs.spaces.actions, self._envs.num_envs
        actions = codec.to_env(codec.random(count, self._seen.mask, self._rng))
        for row in np.flatnonzero(self._rng.random(count) >= epsilon).tolist() if self._function is not None else ():
            mask = {MASK_KEY: None if self._seen.mask is None else self._seen.mask[row]} if self._takes_mask else {}
            actions[row] = _as_action(self._players[row](self._observation(row), **mask), codec.space)
        return (actions,)

    def observe(self, step: Step[np.ndarray]) -> None:
        self._seen = step.observation
        for row in step.metrics:
            self._players[row] = self._new_player()

    def _observation(self, row: int) -> Any:
        if isinstance(self._envs, EnvList) and isinstance(single := self._envs.envs[row], KeepsObservation):
            return single.latest
        spaces, leaves, parts = self._envs.spaces, named_leaves(self._seen.values), []
        if spaces.observations.padded:
            raise UsageError("A function gets sequences and graphs only from single environments, not from a vector.")
        for path, space in walk(spaces.observation):
            name = ".".join(map(str, path))
            value = self._seen.mask if path[:1] == (MASK_KEY,) else leaves[name]
            parts.append(np.asarray(value[row] + spaces.observations.starts.get(name, 0), space.dtype)[()])
        return nest(spaces.observation, iter(parts))


class KeepsObservation(gym.ObservationWrapper):
    """As the environment gave it, before it is cast and flattened."""

    def observation(self, observation: Any) -> Any:
        self.latest = observation
        return observation


def _as_action(action: Any, whole: gym.Space) -> Any:
    """Clipped to its bounds, as a policy's is."""
    parts = []
    try:
        for path, space in walk(whole):
            part = np.reshape(follow_path(action, path), space.shape)
            is_box = isinstance(space, gym.spaces.Box)
            parts.append((part.clip(space.low, space.high) if is_box else part).astype(space.dtype)[()])
            if not space.contains(np.asarray(parts[-1])) or not (is_box or np.array_equal(part, parts[-1])):
                raise ValueError(action)
    except (ValueError, TypeError, KeyError, IndexError):
        raise UsageError(f"The function returned {action!r}, which is not an action of {whole}.") from None
    return nest(whole, iter(parts))
