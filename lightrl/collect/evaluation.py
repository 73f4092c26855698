"""Scoring a frozen policy on environments of its own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lightrl.aliases import Results
from lightrl.collect.baseline import FunctionActor, KeepsObservation
from lightrl.collect.episodes import Episode, summarize
from lightrl.collect.playing import Move, even_shares, play_episodes
from lightrl.envs.atari import EVALUATION_EPSILON
from lightrl.envs.batched import BatchedEnv, EnvList
from lightrl.envs.factory import Env
from lightrl.envs.functional_batch import FunctionalBatch
from lightrl.envs.spaces import Spaces
from lightrl.envs.step import Observation, take_rows
from lightrl.errors import RunError
from lightrl.fast.classic import fastest_form
from lightrl.fast.networks import with_fast_paths
from lightrl.policies.base import Policy
from lightrl.policies.rollout import find_non_finite
from lightrl.runtime import scopes
from lightrl.runtime.seeding import derive_seed, fork_rng

CANNOT_OPEN = "This environment was being made for an evaluation. Engine(eval_every=None) trains without any."
_MOST_ROWS = 4096  # of a simulator that is made for an evaluation


@dataclass(frozen=True)
class EvaluationOptions:
    """Args:
    epsilon: the probability of a random action at each step. None is the task's usual one.
    num_envs: the most environments that are open at once.
    on_step: called at each step, as a sign of life.
    lists_returns: whether the results have each episode's return too.
    """

    epsilon: float | None = None
    num_envs: int | None = None
    on_step: Callable[[], None] = field(default=lambda: None)
    lists_returns: bool = False

    def returns_of(self, played: Sequence[Episode], places: Sequence[int]) -> Results:
        """In an order that no policy changes, so that those of two can be paired."""
        order = np.argsort(places, kind="stable")
        return {"returns": [played[each].total_reward for each in order]} if self.lists_returns else {}

    def in_force(self) -> AbstractContextManager[None]:
        """They then reach an evaluation even through a subclass's `evaluate`, which knows nothing of them."""
        return scopes.variable(options_in_force, self)


options_in_force = ContextVar("evaluation_options", default=EvaluationOptions())  # noqa: B039 (it is frozen)


def evaluate_policy(policy: Policy, env: Env, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> Results:
    """Plays `episodes` whole episodes, and leaves the generators as they were.

    The rows of a simulator all play as many, which may come to more. An episode that reaches `max_steps` counts as it
    stands, and in `cut_episodes`.
    """
    options_in_force.get().on_step()
    with (
        fork_rng(seed),
        closing(_open(env, _width(episodes, policy.spaces), seed, policy)) as envs,
        policy.acting(),
        with_fast_paths(policy),
    ):

        def player(first: Observation) -> Policy:
            policy.require_fit(envs.spaces, str(env))
            return policy

        return _score(player, envs, env, episodes, seed, greedy=greedy, max_steps=max_steps)


def evaluate_function(
    function: Callable[..., Any] | None, env: Env, spaces: Spaces, episodes: int, seed: int, **how: Any
) -> Results:
    """As `evaluate_policy`, and on the same episodes. With no function it plays at random."""
    with fork_rng(seed), closing(env.make(_width(episodes, spaces), seed, or_fewer=True)) as envs:
        if isinstance(envs, EnvList):
            envs.envs = [KeepsObservation(one) for one in envs.envs]
        return _score(partial(FunctionActor, function, envs, seed=seed), envs, env, episodes, seed, **how)


def _width(episodes: int, spaces: Spaces) -> int:
    most = options_in_force.get().num_envs
    if spaces.on_device:
        return most or min(episodes, _MOST_ROWS)
    return min(episodes, most or max(8, min(episodes // 16, 64)))


def _score(
    player: Callable[[Observation], Policy | FunctionActor],
    envs: BatchedEnv,
    env: Env,
    episodes: int,
    seed: int,
    *,
    greedy: bool,
    max_steps: int,
) -> Results:
    options = options_in_force.get()
    usual = EVALUATION_EPSILON if env.is_atari else 0.0
    epsilon = usual if options.epsilon is None else options.epsilon
    if isinstance(envs, FunctionalBatch) and options.num_envs is None:  # whose rows cost next to nothing
        envs.num_envs = min(episodes, _MOST_ROWS)
    owed, played, rows, cut = _shares(episodes, envs), list[Episode](), list[int](), 0
    with envs.as_made():
        while owed.any():  # an environment whose episode was cut waits until all can be reset
            seed = derive_seed(seed, "again") if played else seed
            first = envs.begin_scoring(seed, max_steps)
            for move in play_episodes(
                player(first), envs, first, owed, explore=not greedy, max_steps=max_steps, epsilon=epsilon
            ):
                _refuse_non_finite(move, env)
                for row, episode in move.episodes.items():
                    if row not in move.step.metrics:
                        cut += 1
                        episode.metrics.update({"stalled": 1.0} if env.is_atari else {})
                    played.append(episode)
                    rows.append(row)
                    owed[row] -= 1
                options.on_step()
    results = summarize(played) | ({"cut_episodes": cut} if cut else {}) | options.returns_of(played, rows)
    if env.is_atari:
        results["stalled_games"] = round(results.pop("stalled") * episodes)
    return results


def _shares(episodes: int, envs: BatchedEnv) -> np.ndarray:
    """The episodes of each row. Rows may differ, as in their terrain, and neighbours are the most alike."""
    count = envs.num_envs
    if envs.spaces.on_device:
        return np.full(count, -(-episodes // count))
    if episodes < count:
        return np.bincount((2 * np.arange(episodes) + 1) * count // (2 * episodes), minlength=count)
    return even_shares(episodes, count)


def _open(env: Env, width: int, seed: int, policy: Policy) -> BatchedEnv:
    try:
        return fastest_form(env.make(width, seed, like=policy.spaces, or_fewer=True, device=policy.device), env)
    except Exception as error:
        error.add_note(CANNOT_OPEN)
        raise


def _refuse_non_finite(move: Move, env: Env) -> None:
    reward, final, rows = move.step.reward, move.step.final_observation.values, move.playing
    if find_non_finite(reward, final) and (found := find_non_finite(reward[rows], take_rows(final, rows))):
        raise RunError(
            f"{env} gave a NaN or infinite {found[0]} in an evaluation. `lightrl check --env` tests an environment."
        )
