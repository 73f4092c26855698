"""Gymnasium's CartPole and Pendulum, stepped as arrays. Each row is what its single environment would give.

The single environments still hold the constants and draw every start.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from numpy.typing import ArrayLike

from lightrl.envs.batched import BatchedEnv, EnvList, Rows
from lightrl.envs.classic_control import move_cart_pole, move_pendulum
from lightrl.envs.factory import Env
from lightrl.envs.layers import layers_of
from lightrl.envs.partial import KeepEntries
from lightrl.envs.step import Metrics, Observation, Step
from lightrl.envs.tensor_env import TensorEnv
from lightrl.fast import switch
from lightrl.fast.batches import batch_of

_FEWEST_WORTH_ARRAYS = 3
_Moved: TypeAlias = tuple[ArrayLike, ArrayLike, np.ndarray, np.ndarray]


def fastest_form(made: BatchedEnv, source: Env) -> BatchedEnv:
    """Takes environments that have just been made. Only those of a stock id are known to be held by nobody else."""
    if isinstance(made, TensorEnv) and hasattr(type(made.env), "make_tensordict"):
        made.env.make_tensordict = batch_of
    is_stock = isinstance(source.target, EnvSpec) and not (source.registration or source.wrappers)
    if not (switch.is_on() and type(made) is EnvList and is_stock):
        return made
    envs = made.envs
    env: Any = envs[0]
    limit, entries = np.inf, slice(None)
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker, KeepEntries):
        own = vars(env)
        limit, entries, env = min(limit, own.get("_max_episode_steps", limit)), own.get("entries", entries), env.env
    kind = {CartPoleEnv: _CartPoles, PendulumEnv: _Pendulums}.get(type(env))
    if kind is None or len(envs) < _FEWEST_WORTH_ARRAYS or env.render_mode or vars(env).get("_sutton_barto_reward"):
        return made
    return kind(envs, limit, entries)


class _ArrayPhysics(EnvList):
    variables: int
    may_sample_spaces = False

    def __init__(self, envs: list[gym.Env], limit: float, entries: slice | list[int]) -> None:
        super().__init__(envs)
        self.model: Any = envs[0].unwrapped
        self.limit, self.entries = limit, entries
        self.state, self.steps = np.zeros((self.variables, len(envs))), np.zeros(len(envs), np.int64)

    def start_rows(self, rows: Sequence[int], seeds: Sequence[int] | None = None) -> Observation:
        observation = super().start_rows(rows, seeds)
        for row in rows:
            self.state[:, row], self.steps[row] = vars(self.envs[row].unwrapped)["state"], 0
        return observation

    def step_rows(self, rows: Rows, actions: np.ndarray) -> Step[np.ndarray]:
        state, seen, reward, terminated = self.move(self.state[:, rows], actions)
        self.state[:, rows] = state
        self.steps[rows] = steps = self.steps[rows] + 1
        observation = Observation(np.array(seen, np.float32).T[:, self.entries].copy())
        truncated = steps >= self.limit
        metrics: dict[int, Metrics] = {row: {} for row in (terminated | truncated).nonzero()[0].tolist()}
        return Step(observation, observation, reward, terminated, truncated, None, None, {}, metrics)

    def plain(self) -> BatchedEnv:
        for row, env in enumerate(self.envs):
            vars(env.unwrapped)["state"] = self.state[:, row].copy()
            for layer in layers_of(env):
                if isinstance(layer, TimeLimit):
                    vars(layer)["_elapsed_steps"] = int(self.steps[row])
        singles = EnvList(self.envs)
        singles.info_keys, singles.stagger = self.info_keys, self.stagger
        return singles

    def move(self, state: np.ndarray, actions: np.ndarray) -> _Moved:
        """The next [variables, N] state, the [entries, N] observation, the rewards and the terminations."""
        raise NotImplementedError


class _CartPoles(_ArrayPhysics):
    variables = 4

    def move(self, state: np.ndarray, actions: np.ndarray) -> _Moved:
        state, has_fallen = move_cart_pole(self.model, state, actions)
        return state, state, np.ones(len(actions)), has_fallen


class _Pendulums(_ArrayPhysics):
    variables = 2

    def move(self, state: np.ndarray, actions: np.ndarray) -> _Moved:
        (angle, spin), reward = move_pendulum(self.model, state, actions, _squares)
        return (angle, spin), (np.cos(angle), np.sin(angle), spin), reward, np.zeros(len(reward), bool)


def _squares(values: np.ndarray) -> np.ndarray:
    return np.array([each**2 for each in values])  # `pow` on a lone number may round otherwise than a product
