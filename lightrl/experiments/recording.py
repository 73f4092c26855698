"""`lightrl record`: whole episodes, with what went on inside the agent at each step."""

import copy
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.multi_agent import MultiAgent
from lightrl.algorithms.offline import Offline
from lightrl.collect.info import InfoColumns
from lightrl.collect.pettingzoo_batch import PettingZooBatch
from lightrl.collect.playing import Move, as_float32, even_shares, play_episodes
from lightrl.config import checks
from lightrl.envs import simulators
from lightrl.envs.batched import BatchedEnv
from lightrl.envs.factory import Env
from lightrl.envs.games import Agent, AgentStep
from lightrl.envs.spaces import Tree
from lightrl.envs.step import Observation, Step, map_tree, take_rows
from lightrl.envs.teams import infer_spaces, open_games
from lightrl.errors import UsageError
from lightrl.experiments.watching import Arrays, Watcher, padded, step_arrays
from lightrl.loading import StoredRun, to_play
from lightrl.networks.modes import eval_mode
from lightrl.policies.base import Policy, on_device
from lightrl.policies.rollout import Transitions, with_privileged
from lightrl.runtime.devices import torch_threads
from lightrl.runtime.seeding import derive_seed, fork_rng

_MOST_ENVS = 64


class _AgentMove(NamedTuple):
    before: AgentStep
    after: AgentStep
    transition: Transitions  # of one row, as the agent's policy perceived it


def record_episodes(
    run: Algorithm | str | os.PathLike[str],
    env: object = None,
    episodes: int = 10,
    layers: Sequence[str] = (),
    info_keys: Sequence[str] = (),
    *,
    greedy: bool = True,
    seed: int = 0,
    max_steps: int = 30_000,
    trust: bool = False,
) -> Arrays:
    """Plays with frozen weights, and returns [episodes, steps, ...] arrays, which are 0 where `valid` is false.

    They are `observation`, `action`, `reward`, `terminated`, `truncated`, `next_observation` and `valid`; `state` with
    a core, once it has read the step's observation; `value` with a critic; `probs` for discrete actions; any
    `action_mask` and `next_action_mask`; `info/KEY` and `layer/NAME`. A Dict's parts are named as in `observation/KEY`.
    A team has all of these for each agent, as in `AGENT/reward`, and an agent's steps are its own moves.

    Args:
        run: a run folder, a checkpoint, or a trained algorithm.
        env: if not the run's own. An algorithm needs one.
        layers: the names of modules, such as "trunk.encoder", "head.0" or "critic", whose outputs are kept.
        info_keys: the entries of `info` to keep.
        greedy: otherwise actions are sampled as in training.
        max_steps: where an episode is cut, and counts as truncated.
        trust: as in `load_policy`.
    """
    algorithm, env = opened(run, env, trust)
    episodes, max_steps = checks.whole("episodes", episodes), checks.whole("max_steps", max_steps)
    policy, keys, played = algorithm.policy, checks.names("info_keys", info_keys), list[Arrays]()
    layers, columns = checks.names("layers", layers), InfoColumns(keys)
    with fork_rng(seed), simulators.one_of_each(), torch_threads(1), eval_mode(algorithm), ExitStack() as stack:
        if isinstance(algorithm, MultiAgent):
            policy.require_fit(infer_spaces(env, plays=False), str(env))
            batch = stack.enter_context(closing(PettingZooBatch(policy, open_games(env, 1), for_training=True)))
            stack.enter_context(policy.acting())
            for number in range(episodes):
                played.append({})
                for agent, own in _play_game(batch, seed + number, greedy, max_steps).items():
                    played[-1] |= _agent_arrays(algorithm, agent, own, layers, columns)
        else:
            watcher = Watcher(algorithm, layers, stack)
            made = env.make(min(episodes, _MOST_ENVS), seed, like=policy.spaces, or_fewer=True, device=policy.device)
            envs = stack.enter_context(closing(made))
            stack.enter_context(envs.as_made())
            envs.info_keys, envs.spaces = keys, replace(envs.spaces, exact=not envs.spaces.on_device)
            while len(played) < episodes:
                first = envs.reset(derive_seed(seed, "recording", len(played)))
                policy.require_fit(envs.spaces, str(env))
                shares = even_shares(episodes - len(played), envs.num_envs)
                moves = play_episodes(policy, envs, first, shares, explore=not greedy, max_steps=max_steps)
                played += _play(algorithm, envs, moves, watcher, columns)
    lengths = [max(map(len, each.values()), default=0) for each in played]
    columns.report_unseen(sum(lengths), has_had_its_chance=True)
    return padded(played, max(lengths))


def opened(run: Algorithm | str | os.PathLike[str], env: object, trust: bool) -> tuple[Any, Env]:
    stored, algorithm = None, run
    if not isinstance(run, Algorithm):
        stored = StoredRun(run, trust=trust)
        algorithm = stored.algorithm()
    if not hasattr(algorithm, "policy"):
        raise UsageError(f"This {type(algorithm).__name__} has no trained policy to record.")
    if env is None and stored is None:
        raise UsageError("An algorithm does not know its environment. Pass env, or a run folder.")
    played = to_play(stored.env_to_score() if env is None and stored else env)
    return algorithm, algorithm.as_logged(played) if isinstance(algorithm, Offline) else played


def _play(
    algorithm: Any, envs: BatchedEnv, moves: Iterable[Move], watcher: Watcher, columns: InfoColumns
) -> list[Arrays]:
    """The episodes of the first row, then those of the second, and so on."""
    kept, infos, spans = [], [], []
    for move in moves:
        step, arrays = move.step, _inside(algorithm, envs, move, watcher)
        arrays |= step_arrays(envs.spaces, algorithm.policy.spaces.actions, move.observation, move.action, step)
        kept.append(arrays)
        infos.append(step.info)
        for row, episode in move.episodes.items():
            spans.append((row, len(kept) - episode.length, len(kept)))
            arrays["truncated"][row] |= row not in step.metrics
    whole = {name: np.stack([each[name] for each in kept], 1) for name in kept[0]}
    for key in columns.keys:
        whole[f"info/{key}"] = columns.stack(key, [each.get(key, ()) for each in infos], envs.num_envs)
    return [{name: values[row, start:end] for name, values in whole.items()} for row, start, end in sorted(spans)]


@torch.inference_mode()
def _inside(algorithm: Any, envs: BatchedEnv, move: Move, watcher: Watcher) -> Arrays:
    policy, features = algorithm.policy, watcher.outputs["trunk"]
    inputs, seen = _with_time(move.inputs, policy), _with_time(as_float32(move.observation).values, policy)
    if set(policy.preprocessor.privileged.leaves) <= set(envs.spaces.observations.leaves):
        inside = algorithm.inspect(features, with_privileged(policy, inputs, seen), _with_time(move.action, policy))
    else:
        inside = policy.probabilities(features, inputs.mask)
    state = {"state": move.state[:, None]} if policy.state_size else {}
    return watcher.take(inside | state, envs.num_envs)


def _play_game(batch: PettingZooBatch, seed: int, greedy: bool, max_steps: int) -> dict[Agent, list[_AgentMove]]:
    batch.start([0], [seed])
    game, moves, acted_on = batch.games[0], dict[Agent, list[_AgentMove]](), dict[Agent, AgentStep]()
    while not game.is_over and game.steps < max_steps:
        acted_on |= copy.deepcopy(batch.acting_agents[0])  # a game may write into the arrays that it gave
        for group, rows, transitions, steps in batch.step([0], explore=not greedy, opponent={}):
            for place, (row, after) in enumerate(zip(rows, copy.deepcopy(steps), strict=True)):
                agent = batch.policy.agents[group][row]
                moves.setdefault(agent, []).append(_AgentMove(acted_on[agent], after, take_rows(transitions, [place])))
        for agent in game.late.keys() & moves.keys() & batch.are_out[0]:
            moves[agent][-1].transition.reward[:] += game.late[agent]
    for own in () if game.is_over else moves.values():
        own[-1].transition.truncated[:] = ~own[-1].transition.terminated
    return moves


@torch.inference_mode()
def _agent_arrays(
    team: MultiAgent, agent: Agent, moves: Sequence[_AgentMove], layers: Sequence[str], columns: InfoColumns
) -> Arrays:
    """Takes the agent's moves again, side by side, each from the state that it had then."""
    member, spaces = team.members[team.policy.group_of[agent]], team.spaces.agents[agent]
    policy, count = member.policy, len(moves)
    steps = map_tree(lambda *parts: np.concatenate(parts), *[each.transition for each in moves])
    read = partial(spaces.observations.batch, count=count, listed=True)
    before = Observation(read([each.before.observation for each in moves]), steps.inputs.mask)
    after = Observation(read([each.after.observation for each in moves]), steps.next_inputs.mask)
    step = Step(after, after, steps.reward, steps.terminated, steps.truncated)
    arrays = step_arrays(spaces, policy.spaces.actions, before, steps.action, step)
    inputs, action = _with_time(steps.inputs, policy), _with_time(steps.action, policy)
    state = on_device(steps.state, policy.device) if policy.state_size else torch.empty(0)
    with ExitStack() as stack:
        watcher = Watcher(member, layers, stack)
        features = policy.trunk(inputs, state[..., : policy.trunk.state_size])[0]
        policy.choose(features, inputs.mask, False)
        arrays |= watcher.take(member.inspect(features, inputs, action), count)
    if policy.state_size:
        arrays["state"] = steps.next_state
    arrays |= {f"info/{key}": values for key, values in columns.read([each.after.info for each in moves]).items()}
    return {f"{agent}/{name}": values for name, values in arrays.items()}


def _with_time(tree: Tree, policy: Policy) -> Tree:
    """[N, ...] arrays as [N, 1, ...] tensors."""
    return map_tree(lambda leaf: on_device(leaf[:, None], policy.device), tree)
