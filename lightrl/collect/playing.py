"""Whole episodes of a frozen policy: for evaluations, evolution, recordings and videos."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lightrl.collect.actor import Actor
from lightrl.collect.baseline import FunctionActor
from lightrl.collect.episodes import Episode, EpisodeCounter
from lightrl.envs.batched import BatchedEnv
from lightrl.envs.spaces import Tree
from lightrl.envs.step import Observation, Step, map_tree
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy


class Move(NamedTuple):
    """A step of all rows.

    Attributes:
        inputs: what the policy's networks read of the `observation`.
        state: the core's, once it has read them.
        playing: true for the rows that still owed an episode.
        episodes: by row, the owed ones that ended here. Those that were cut are not among the step's `metrics`.
    """

    observation: Observation
    inputs: PolicyInput
    action: np.ndarray
    state: Tree
    step: Step[np.ndarray]
    playing: np.ndarray
    episodes: dict[int, Episode]


def play_episodes(
    policy: Policy | FunctionActor,
    envs: BatchedEnv,
    observation: Observation,
    shares: np.ndarray,
    *,
    explore: bool,
    max_steps: float,
    epsilon: float = 0.0,
) -> Iterator[Move]:
    """Plays on from the first `observation`, within `policy.acting`, until each row has played its share of episodes.

    Shares are fixed, since taking the first episodes to finish would favour short ones. An episode is cut at
    `max_steps`, and its row then plays no more, since it cannot be reset alone.
    """
    actor: Any = policy
    to_env: Any = np.asarray
    if not isinstance(policy, FunctionActor):
        actor, to_env = Actor(policy, as_float32(observation), envs.num_envs), policy.spaces.actions.to_env
    owed, playing, counter = shares.copy(), shares > 0, EpisodeCounter(envs.num_envs)
    envs.patience, time, goes_on = max_steps, 0, playing.any()
    while goes_on:
        inputs, action = actor.inputs, actor.act(explore=explore, epsilon=epsilon)[0]
        step, time = envs.step(to_env(action)), time + 1
        episodes = {row: episode for row, episode in counter.count(step).items() if playing[row]}
        for row in episodes:
            owed[row] -= 1
        if time >= max_steps:
            for row in np.flatnonzero((counter.length >= max_steps) & playing).tolist():
                episodes[row], owed[row] = counter.finish(row, {}), 0
        yield Move(observation, inputs, action, actor.core_state, step, playing, episodes)
        observation = step.observation
        if envs.spaces.exact:
            step = step._replace(
                observation=as_float32(observation), final_observation=as_float32(step.final_observation)
            )
        actor.observe(step)
        if episodes:
            playing = owed > 0
            goes_on = playing.any()


def as_float32(observation: Observation) -> Observation:
    """A recording's observations may be float64, which a policy does not read."""
    return map_tree(lambda leaf: leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf, observation)


def even_shares(episodes: int, rows: int) -> np.ndarray:
    return episodes // rows + (np.arange(rows) < episodes % rows)
