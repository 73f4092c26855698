"""A recording of several agents. Each has the arrays of a single agent, over its own moves."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
import torch

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.multi_agent import MultiAgent
from lightrl.collect.info import InfoColumns
from lightrl.collect.pettingzoo_batch import PettingZooBatch
from lightrl.collect.streams import Columns
from lightrl.envs.factory import Env
from lightrl.envs.games import Agent, Sighting
from lightrl.envs.info import entries
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.envs.teams import open_games, survey
from lightrl.experiments.watching import Arrays, Watcher, action_arrays, in_task_units, observation_arrays, padded
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import on_device


class _Move(NamedTuple):
    before: Sighting
    after: Sighting
    step: Columns  # of one row, as the agent's policy perceived it


def record_team(
    team: MultiAgent,
    env: Env,
    episodes: int,
    layers: Sequence[str],
    info_keys: Sequence[str],
    *,
    greedy: bool,
    seed: int,
    max_steps: int,
) -> Arrays:
    team.policy.require_fit(survey(env, plays=False), str(env))
    columns, played = InfoColumns(info_keys), list[Arrays]()
    with closing(PettingZooBatch(team.policy, open_games(env, 1), for_training=True)) as table, team.policy.acting():
        for number in range(episodes):
            played.append({})
            for agent, moves in _play(table, seed + number, greedy, max_steps).items():
                member = team.members[team.policy.group_of[agent]]
                steps = {key: np.concatenate([each.step[key] for each in moves]) for key in moves[0].step}
                arrays = _outside(moves, steps, team.spaces.agents[agent]) | _inside(member, steps, layers)
                for key, values in entries([each.after.info for each in moves], info_keys).items():
                    arrays[f"info/{key}"] = columns.stack(key, [values], len(moves))[:, 0]
                played[-1] |= {f"{agent}/{name}": values for name, values in arrays.items()}
    columns.report_unseen(episodes, has_had_its_chance=True)
    return padded(played)


def _play(table: PettingZooBatch, seed: int, greedy: bool, max_steps: int) -> dict[Agent, list[_Move]]:
    table.start([0], [seed])
    game, moves, acted_on = table.games[0], dict[Agent, list[_Move]](), dict[Agent, Sighting]()
    while not game.is_over and game.steps < max_steps:
        acted_on |= copy.deepcopy(table.movers[0])  # a game may write into the arrays that it gave
        for group, rows, steps, sightings in table.step([0], explore=not greedy, rival={}):
            for place, (row, after) in enumerate(zip(rows, copy.deepcopy(sightings), strict=True)):
                agent = table.policy.agents[group][row]
                step = {key: values[place : place + 1] for key, values in steps.items()}
                moves.setdefault(agent, []).append(_Move(acted_on[agent], after, step))
        for agent in game.late.keys() & moves.keys() & table.are_out[0]:
            moves[agent][-1].step["next", "reward"] += game.late[agent]
    for own in () if game.is_over else moves.values():
        own[-1].step["next", "truncated"] = ~own[-1].step["next", "terminated"]
    return moves


def _outside(moves: Sequence[_Move], steps: Columns, spaces: Spaces) -> Arrays:
    arrays = action_arrays(steps["action",], spaces) | {"valid": np.ones(len(moves), bool)}
    arrays |= {name: steps["next", name] for name in ("reward", "terminated", "truncated")}
    if (MASK_KEY,) in steps:
        arrays |= {MASK_KEY: steps[MASK_KEY,], f"next_{MASK_KEY}": steps["next", MASK_KEY]}
    before, after = [each.before.observation for each in moves], [each.after.observation for each in moves]
    for name, observations in (("observation", before), ("next_observation", after)):
        seen = spaces.observations.batch(observations, len(moves), listed=True)
        arrays |= observation_arrays(name, seen, spaces)
    return arrays


@torch.inference_mode()
def _inside(member: Algorithm, steps: Columns, layers: Sequence[str]) -> Arrays:
    """Takes the agent's moves again, side by side, each from the state that it had then."""
    policy, count = member.policy, len(steps["action",])
    leaves = {key[1]: values for key, values in steps.items() if key[0] == "observation"}
    others = (steps.get((name,)) for name in ("is_init", "feedback", MASK_KEY))
    inputs = PolicyInput(leaves.get("", leaves), *others).map(lambda leaf: on_device(leaf[:, None], policy.device))
    state = on_device(steps["state",], policy.device) if policy.state_size else torch.empty(0)
    with ExitStack() as stack:
        watcher = Watcher(member, layers, stack)
        features = policy.trunk(inputs, state[..., : policy.trunk.state_size])[0]
        policy.choose(features, inputs.mask, False)
        inside = member.inspect(features, inputs, on_device(steps["action",][:, None], policy.device))
        inside = {key: each[:, 0] for key, each in in_task_units(inside, member).items()} | watcher.take(count)
    arrays = {key: each.numpy(force=True) for key, each in inside.items()}
    return arrays | ({"state": steps["next", "state"]} if policy.state_size else {})
