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
from lightrl.envs.factory import Env
from lightrl.envs.games import Agent, AgentStep
from lightrl.envs.info import entries
from lightrl.envs.spaces import MASK_KEY, Spaces
from lightrl.envs.step import map_tree, take_rows
from lightrl.envs.teams import infer_spaces, open_games
from lightrl.experiments.watching import Arrays, Watcher, action_arrays, in_task_units, observation_arrays, padded
from lightrl.policies.base import on_device
from lightrl.policies.rollout import Transitions


class _Move(NamedTuple):
    before: AgentStep
    after: AgentStep
    transition: Transitions  # of one row, as the agent's policy perceived it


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
    team.policy.require_fit(infer_spaces(env, plays=False), str(env))
    columns, played = InfoColumns(info_keys), list[Arrays]()
    with closing(PettingZooBatch(team.policy, open_games(env, 1), for_training=True)) as batch, team.policy.acting():
        for number in range(episodes):
            played.append({})
            for agent, moves in _play(batch, seed + number, greedy, max_steps).items():
                member = team.members[team.policy.group_of[agent]]
                steps = map_tree(lambda *parts: np.concatenate(parts), *[each.transition for each in moves])
                arrays = _outside(moves, steps, team.spaces.agents[agent]) | _inside(member, steps, layers)
                for key, values in entries([each.after.info for each in moves], info_keys).items():
                    arrays[f"info/{key}"] = columns.stack(key, [values], len(moves))[:, 0]
                played[-1] |= {f"{agent}/{name}": values for name, values in arrays.items()}
    columns.report_unseen(episodes, has_had_its_chance=True)
    return padded(played)


def _play(batch: PettingZooBatch, seed: int, greedy: bool, max_steps: int) -> dict[Agent, list[_Move]]:
    batch.start([0], [seed])
    game, moves, acted_on = batch.games[0], dict[Agent, list[_Move]](), dict[Agent, AgentStep]()
    while not game.is_over and game.steps < max_steps:
        acted_on |= copy.deepcopy(batch.acting_agents[0])  # a game may write into the arrays that it gave
        for group, rows, transitions, steps in batch.step([0], explore=not greedy, opponent={}):
            for place, (row, after) in enumerate(zip(rows, copy.deepcopy(steps), strict=True)):
                agent = batch.policy.agents[group][row]
                moves.setdefault(agent, []).append(_Move(acted_on[agent], after, take_rows(transitions, [place])))
        for agent in game.late.keys() & moves.keys() & batch.are_out[0]:
            moves[agent][-1].transition.reward[:] += game.late[agent]
    for own in () if game.is_over else moves.values():
        own[-1].transition.truncated[:] = ~own[-1].transition.terminated
    return moves


def _outside(moves: Sequence[_Move], steps: Transitions, spaces: Spaces) -> Arrays:
    arrays = action_arrays(steps.action, spaces) | {"valid": np.ones(len(moves), bool)}
    arrays |= {name: getattr(steps, name) for name in ("reward", "terminated", "truncated")}
    if steps.inputs.mask is not None:
        arrays |= {MASK_KEY: steps.inputs.mask, f"next_{MASK_KEY}": steps.next_inputs.mask}
    before, after = [each.before.observation for each in moves], [each.after.observation for each in moves]
    for name, observations in (("observation", before), ("next_observation", after)):
        seen = spaces.observations.batch(observations, len(moves), listed=True)
        arrays |= observation_arrays(name, seen, spaces)
    return arrays


@torch.inference_mode()
def _inside(member: Algorithm, steps: Transitions, layers: Sequence[str]) -> Arrays:
    """Takes the agent's moves again, side by side, each from the state that it had then."""
    policy, count = member.policy, len(steps.action)
    inputs = steps.inputs.map(lambda leaf: on_device(leaf[:, None], policy.device))
    state = on_device(steps.state, policy.device) if policy.state_size else torch.empty(0)
    with ExitStack() as stack:
        watcher = Watcher(member, layers, stack)
        features = policy.trunk(inputs, state[..., : policy.trunk.state_size])[0]
        policy.choose(features, inputs.mask, False)
        inside = member.inspect(features, inputs, on_device(steps.action[:, None], policy.device))
        inside = {key: each[:, 0] for key, each in in_task_units(inside, member).items()} | watcher.take(count)
    arrays = {key: each.numpy(force=True) for key, each in inside.items()}
    return arrays | ({"state": steps.next_state} if policy.state_size else {})
