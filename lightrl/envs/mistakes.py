"""Mistakes that leave an environment valid, but leave little to learn. They show in a log of random play."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightrl.envs.spaces import named_leaves
from lightrl.envs.step import Step

FEWEST_EPISODES = 3
_MOST_FEATURES = 256
_SHORTEST_LIMIT = 5  # a task of fewer steps is a bandit, or ends by its rules


class Moment(NamedTuple):
    """A step of the first environment. A large observation is thinned, and followed by the sum of all of it."""

    observation: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    digests: dict[str, int]  # of each of the observation's keys

    @classmethod
    def of(cls, step: Step[np.ndarray]) -> "Moment":
        leaves = {name: np.ravel(leaf[0]) for name, leaf in named_leaves(step.final_observation.values).items()}
        seen = np.concatenate(list(leaves.values()))
        thinned = np.append(seen[:: -(-len(seen) // _MOST_FEATURES)], seen.sum(dtype=float))
        digests = {name: hash(leaf.tobytes()) for name, leaf in leaves.items()}
        return cls(thinned, float(step.reward[0]), bool(step.terminated[0]), bool(step.truncated[0]), digests)

    def resembles(self, other: "Moment", tolerance: float = 0.0) -> bool:
        return np.allclose(np.hstack(self[:-1]), np.hstack(other[:-1]), tolerance, tolerance)


def mistakes_in(log: Sequence[Moment], *, is_blind: bool) -> dict[str, str]:
    """A sentence on each, by its kind. `is_blind` says that the task is meant to show nothing."""
    episodes = _episodes_in(log)
    lengths, found = set(map(len, episodes)), {}
    is_still = all(np.array_equal(moment.observation, each[0].observation) for each in episodes for moment in each)
    if is_still and max(lengths, default=0) > 1 and not is_blind:
        found["constant observation"] = (
            "The observation never changed within an episode, so the agent is blind. Fill it in from the state at "
            "each step. A bandit's space is Discrete(1)."
        )
    is_constant = len({moment.reward for moment in log}) == 1
    if is_constant and (len(lengths) == 1 or not log[0].reward):  # a wage for each step is a signal, if lengths vary
        found["constant reward"] = (
            f"The reward was {log[0].reward:g} at each of {len(log):,} random steps, so all episodes scored alike. "
            "See that it can change. If it is only that rare, add a reward for progress, or use RND or hindsight."
        )
    if limit := _hidden_time_limit(episodes):
        found["time limit"] = (
            f"Episodes terminate at step {limit}, and the observation has no clock, so this looks like a time limit. "
            "Report that as truncated, and not as terminated. If the task does end there, observe the time."
        )
    return found


def still_keys(log: Sequence[Moment]) -> list[str]:
    """Those of the observation that never changed within an episode, if others did."""
    pairs = [(episode[0].digests, moment.digests) for episode in _episodes_in(log) for moment in episode]
    changing = {name for first, later in pairs for name in first if first[name] != later[name]}
    return [name for name in log[0].digests if name not in changing] if changing else []


def _episodes_in(log: Sequence[Moment]) -> list[Sequence[Moment]]:
    ends = [place + 1 for place, moment in enumerate(log) if moment.terminated or moment.truncated]
    return [log[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _hidden_time_limit(episodes: list[Sequence[Moment]]) -> int | None:
    """The length at which terminations pile up, unless the agent could see it coming."""
    limit = max(map(len, episodes), default=0)
    longest = [each for each in episodes if len(each) == limit]
    nearly = sum(0.8 * limit <= len(each) < limit for each in episodes)
    if limit < _SHORTEST_LIMIT or len(longest) < max(FEWEST_EPISODES, 3 * nearly):
        return None
    if not all(each[-1].terminated for each in longest):
        return None
    seen = np.array([[moment.observation for moment in each[:-1]] for each in longest])  # [episodes, steps, features]
    by_the_clock = seen[0][:, (seen == seen[0]).all((0, 1))]
    if (by_the_clock[:-1] != by_the_clock[-1]).any(1).all():
        return None
    # The time may also be spread over many features, as the height of a falling ball is, or a board's filled cells.
    seen = np.concatenate([seen, seen != seen[:, :1]], 2)
    features, time = seen.reshape(-1, seen.shape[2]), np.tile(np.arange(limit - 1.0), len(seen))
    features, time = features - features.mean(0), time - time.mean()
    unexplained = time - features @ np.linalg.lstsq(features, time, rcond=None)[0]
    return limit if unexplained.var() > 0.02 * time.var() else None
