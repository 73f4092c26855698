"""Scoring a frozen policy on environments of its own."""

from contextlib import closing
from typing import Any

import numpy as np

from lightrl.collect.episodes import Episode, EpisodeCounter, summarize
from lightrl.envs.factory import Env
from lightrl.errors import UsageError
from lightrl.policies.actor import Actor
from lightrl.policies.base import Policy
from lightrl.runtime.seeding import borrowed_globals


def evaluate_policy(
    policy: Policy, env: Env, episodes: int, seed: int, *, greedy: bool, max_steps: int
) -> dict[str, Any]:
    """Plays whole episodes, leaving the global generators as they were.

    Each environment plays a fixed share, since taking the first episodes to finish would favour short ones. One that
    reaches `max_steps` is counted as it stands, and in `cut_episodes`; its environment plays no more.
    """
    width = min(episodes, max(8, min(episodes // 16, 64)))
    with borrowed_globals(seed), closing(env.make(width, seed)) as envs, policy.acting():
        obs, count = envs.reset(seed), envs.num_envs
        if not policy.spaces.fits(envs.spaces):
            raise UsageError(f"The policy was made for {policy.spaces}, but {env} has {envs.spaces}.")
        actor, counter = Actor(policy, obs, count), EpisodeCounter(count)
        owed = episodes // count + (np.arange(count) < episodes % count)
        played: list[Episode] = []
        cut = 0
        while owed.any():
            step = envs.step(envs.spaces.actions.to_env(actor.act(greedy=greedy)[0]))
            actor.observe(step)
            for row, episode in counter.count(step).items():
                if owed[row]:
                    played.append(episode)
                    owed[row] -= 1
            for row in np.flatnonzero((counter.length >= max_steps) & (owed > 0)).tolist():
                played.append(counter.finish(row, {}))
                owed[row], cut = 0, cut + 1
    return summarize(played) | ({"cut_episodes": cut} if cut else {})
