"""Logged episodes, as every format of data set gives them, and what can be wrong with them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from lightrl.aliases import Plain
from lightrl.envs.actions import walk
from lightrl.errors import UsageError

Leaves = dict[str, np.ndarray]  # by dotted path; a lone one is named ""
_ROUNDING = 1e-4  # of an action's range


class Masks(NamedTuple):
    before: np.ndarray
    after: np.ndarray


class Steps(NamedTuple):
    """Whole episodes, end to end, as [N, ...] arrays in the environment's own form."""

    observation: Leaves
    action: Leaves
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observation: Leaves
    episode: np.ndarray  # each step's number in the data set
    masks: Masks | None = None


class Log:
    """An open data set.

    Attributes:
        identity: stands for its contents, whatever their name and place.
        frames: the steps that it has, at most.
        env: what it says of the environment to evaluate in: an `id`, its `arguments`, and any `wrappers`.
        spec: the same in full. Making it imports whatever it names.
        lacks_timeouts: whether nothing in it shows where an episode was cut.
        are_spaces_guessed: whether they come from the values alone.
    """

    observation_space: gym.Space
    action_space: gym.Space
    identity: str
    frames: int
    is_masked: bool = False
    env: Plain | None = None
    spec: EnvSpec | None = None
    are_spaces_guessed: bool = False
    has_rewards: bool = True
    lacks_timeouts: bool = False
    notices: list[str]

    def earlier_identity(self) -> str:
        """What runs of format 2 know it by."""
        return self.identity

    def read(self, time_limit: int | None = None) -> Iterator[Steps]:
        """`time_limit` is the step at which episodes were cut, for a log that `lacks_timeouts`."""
        raise NotImplementedError


def spaces_by_path(space: gym.Space) -> dict[str, Any]:
    return {".".join(map(str, path)): part for path, part in walk(space)}


def check_steps(name: str, steps: Steps, seen: dict[str, gym.Space], action_space: gym.Space) -> None:
    """Refuses what does not fit the space of each leaf that is `seen` or of the actions, or is not a number."""

    def refuse(is_bad: np.ndarray, what: str, values: np.ndarray, remedy: str) -> None:
        if is_bad.any():
            row = int(np.argwhere(is_bad)[0][0])
            time = row - int(np.argmax(steps.episode == steps.episode[row]))
            where = f"episode {steps.episode[row]}, step {time}"
            raise UsageError(f"In {name}, {where}, {what} is {values[is_bad][0]}. {remedy}")

    refuse(~np.isfinite(steps.reward), "the reward", steps.reward, "Mend it, or drop that episode.")
    parts = ("observation", steps.observation), ("next_observation", steps.next_observation), ("action", steps.action)
    for kind, leaves in parts:
        wanted = spaces_by_path(action_space) if kind == "action" else seen
        for path, space in wanted.items():
            what = f"the {kind} {path}".strip()
            if path not in leaves:
                has = ", ".join(filter(None, leaves)) or "one array"
                raise UsageError(f"{name} does not fit the environment: it lacks {what}, and has {has}.")
            values, shape = leaves[path], space.shape or ()
            if [side for side in values.shape[1:] if side != 1] != [side for side in shape if side != 1]:
                raise UsageError(
                    f"{name} does not fit the environment: {what} has shape {values.shape[1:]}, not {shape}."
                )
            values = leaves[path] = values.reshape(len(values), *shape)
            if values.dtype.kind == "f":
                refuse(~(np.abs(values) <= np.finfo(np.float32).max), what, values, "Mend it, or drop that episode.")
            if isinstance(space, Discrete | MultiDiscrete):
                count = space.n if isinstance(space, Discrete) else space.nvec
                is_outside = (values < space.start) | (values >= space.start + count) | (values % 1 != 0)
                refuse(is_outside, what, values, f"That is outside {space}.")
            elif kind == "action" and isinstance(space, Box):
                slack = _ROUNDING * np.nan_to_num(space.high.astype(float) - space.low, posinf=0)
                is_outside = (values < space.low - slack) | (values > space.high + slack)
                remedy = f"That is outside the bounds of {space}. Clip it as the environment did."
                refuse(is_outside, what, values, remedy)
    if steps.masks is not None and isinstance(action_space, Discrete):
        index = (steps.action[""] - action_space.start).astype(int)
        is_forbidden = steps.masks.before[np.arange(len(index)), index] == 0
        refuse(is_forbidden, "the action", steps.action[""], "Its mask forbids that.")
