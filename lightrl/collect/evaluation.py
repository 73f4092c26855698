"""Scoring a frozen policy on environments of its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from lightrl.aliases import Results
from lightrl.collect.episodes import Episode, summarize
from lightrl.collect.playing import Move, even_shares, play_episodes
from lightrl.envs.atari import EVALUATION_EPSILON
from lightrl.envs.batched import BatchedEnv
from lightrl.envs.factory import Env
from lightrl.envs.functional_batch import FunctionalBatch
from lightrl.envs.step import take_rows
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
    """

    epsilon: float | None = None
    num_envs: int | None = None
    on_step: Callable[[], None] = field(default=lambda: None)

    def in_force(self) -> AbstractContextManager[None]:
        """They then reach an evaluation even through a subclass's `evaluate`, which knows nothing of them."""
        return scopes.variable(options_in_force, self)


options_in_force = ContextVar("evaluation_options", default=EvaluationOptions())  # noqa: B039 (it is frozen)


def evaluate_policy(policy: Policy, env: Env, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> Results:
    """Plays `episodes` whole episodes, and leaves the generators as they were.

    The rows of a simulator all play as many, which may come to more. An episode that reaches `max_steps` counts as it
    stands, and in `cut_episodes`.
    """
    options = options_in_force.get()
    width = min(episodes, options.num_envs or max(8, min(episodes // 16, 64)))
    if policy.spaces.on_device:
        width = options.num_envs or min(episodes, _MOST_ROWS)
    options.on_step()
    usual = EVALUATION_EPSILON if env.is_atari else 0.0
    epsilon = usual if options.epsilon is None else options.epsilon
    with (
        fork_rng(seed),
        closing(_open(env, width, seed, policy)) as envs,
        envs.as_made(),
        policy.acting(),
        with_fast_paths(policy),
    ):
        if isinstance(envs, FunctionalBatch) and options.num_envs is None:  # whose rows cost next to nothing
            envs.num_envs = min(episodes, _MOST_ROWS)
        owed, played, cut = _shares(episodes, envs), list[Episode](), 0
        while owed.any():  # an environment whose episode was cut waits until all can be reset
            seed = derive_seed(seed, "again") if played else seed
            first = envs.begin_scoring(seed, max_steps)
            policy.require_fit(envs.spaces, str(env))
            for move in play_episodes(
                policy, envs, first, owed, explore=not greedy, max_steps=max_steps, epsilon=epsilon
            ):
                _refuse_non_finite(move, env)
                for row, episode in move.episodes.items():
                    if row not in move.step.metrics:
                        cut += 1
                        episode.metrics.update({"stalled": 1.0} if env.is_atari else {})
                    played.append(episode)
                    owed[row] -= 1
                options.on_step()
    results = summarize(played) | ({"cut_episodes": cut} if cut else {})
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
