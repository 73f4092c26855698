"""Holds what agents learn from against the game's own record of what it paid."""

from collections import Counter

from helpers import Witness
from pettingzoo import AECEnv

from lightrl import Env


def learned_and_paid(engine, team, env, frames):
    """By agent and finished episode, the two sums in one game. Each agent must move in each episode."""
    made = []

    def recorded():
        game = Env.of(env).make_one()
        reset, step, game.ledger = game.reset, game.step, []

        def start(**arguments):
            game.ledger.append(Counter())
            return reset(**arguments)

        def move(action):
            result = step(action)
            if action is not None:
                game.ledger[-1].update(dict(game.rewards if isinstance(game, AECEnv) else result[1]))
            return result

        game.reset, game.step = start, move
        made.append(game)
        return game

    engine(frames, num_envs=1, callbacks=[seen := Witness()]).fit(team, recorded)
    finished, learned, paid = made[-1].ledger[:-1], {}, {}
    assert len(finished) == len(seen.episodes) > 0
    for name, agents in team.policy.agents.items():
        for place, agent in enumerate(agents):
            lives = []
            for rollout in seen.rollouts:
                row = rollout["groups", name][0]
                for time in row["weight"][:, place].nonzero()[:, 0]:
                    if row["is_init"][time, place]:
                        lives.append(0.0)
                    lives[-1] += row["next", "reward"][time, place].item()
            for number, episode in enumerate(finished):
                learned[agent, number], paid[agent, number] = lives[number], episode[agent]
    return learned, paid
