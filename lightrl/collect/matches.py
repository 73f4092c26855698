"""Scoring a team: together, or in a competitive game on each side in turn against a fixed opponent."""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from lightrl.aliases import Results
from lightrl.collect.episodes import Episode, summarize
from lightrl.collect.evaluation import CANNOT_OPEN, options_in_force
from lightrl.collect.pettingzoo_batch import PettingZooBatch
from lightrl.envs.factory import Env
from lightrl.envs.games import Agent, AgentStep, PettingZooAdapter, mask_in
from lightrl.envs.teams import infer_spaces, open_games, random_action
from lightrl.errors import RunError
from lightrl.policies.team import TeamPolicy
from lightrl.runtime import noise
from lightrl.runtime.seeding import fork_rng


def evaluate_team(policy: TeamPolicy, env: Env, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> Results:
    """Plays exactly `episodes` whole episodes, and leaves the generators as they were."""
    options = options_in_force.get()
    with fork_rng(seed):
        try:
            policy.require_fit(infer_spaces(env, plays=False), str(env))
            games = open_games(env, min(episodes, options.num_envs or 32), or_fewer=True)
        except Exception as error:
            error.add_note(CANNOT_OPEN)
            raise
        played: list[Episode] = []
        epsilon = options.epsilon or 0.0
        for ended in play(policy, games, episodes, seed, greedy=greedy, max_steps=max_steps, epsilon=epsilon):
            played += ended
            options.on_step()
    cut = sum(each.metrics.pop("was_cut") for each in played)
    numbers = [each.metrics.pop("episode_number") for each in played]
    if not np.isfinite([each.total_reward for each in played]).all():
        raise RunError(
            f"{env} gave a NaN or infinite reward in an evaluation. `lightrl check --env` tests an environment."
        )
    return summarize(played) | ({"cut_episodes": cut} if cut else {}) | options.returns_of(played, numbers)


def play(
    policy: TeamPolicy,
    games: list[PettingZooAdapter],
    episodes: int,
    seed: int,
    *,
    greedy: bool,
    max_steps: int,
    epsilon: float = 0.0,
) -> Generator[list[Episode], None, None]:
    """Yields before the first step, and after each one the episodes that it ended. It closes the games."""
    sides = policy.spaces.sides if policy.past_share is not None else {}

    def opposing_action(agent: Agent, seen: AgentStep) -> object:
        if policy.opponent is None:
            return random_action(policy.spaces.agents[agent], seen, noise.generator())
        return policy.opponent(agent, seen.observation, mask_in(seen))

    with closing(PettingZooBatch(policy, games, for_training=False)) as batch, policy.acting():
        for first in range(0, episodes, len(games)):
            playing = list(range(min(len(games), episodes - first)))
            ours = {number: list(sides)[(first + number) % len(sides)] for number in playing if sides}
            for number, side in ours.items():
                batch.opponents[number] = frozenset(policy.group_of).difference(sides[side])
            batch.start(playing, [seed + first + number for number in playing])
            yield []
            while playing:
                batch.step(playing, explore=not greedy, opponent=opposing_action, epsilon=epsilon)
                over = [number for number in playing if games[number].is_over or games[number].steps >= max_steps]
                playing, ended = [number for number in playing if number not in over], list(map(batch.episode, over))
                for number, episode in zip(over, ended, strict=True):
                    episode.metrics.update(was_cut=not games[number].is_over, episode_number=first + number)
                    if sides:
                        episode.metrics.update(_outcome(games[number], sides, ours[number]))
                yield ended


def _outcome(game: PettingZooAdapter, sides: dict[str, list[Agent]], ours: str) -> dict[str, float]:
    """A side wins if its mean return is above that of every other."""
    totals = game.totals()
    present = {name: [totals[agent] for agent in some if agent in totals] for name, some in sides.items()}
    means = {name: np.mean(some or 0.0) for name, some in present.items()}
    lead = means.pop(ours) - max(means.values())
    shares = {"wins": float(lead > 0), "draws": float(lead == 0), "losses": float(lead < 0)}
    return (
        shares
        | {"wins_less_losses": float(np.sign(lead))}
        | {f"{name}/{ours}": share for name, share in shares.items()}
    )
