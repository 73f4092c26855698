"""`lightrl record`: whole episodes, with what went on inside the agent at each step."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.multi_agent import MultiAgent
from lightrl.algorithms.offline import Offline
from lightrl.collect.info import InfoColumns
from lightrl.collect.playing import Move, as_float32, even_shares, play_episodes
from lightrl.config import checks
from lightrl.envs import simulators
from lightrl.envs.batched import BatchedEnv
from lightrl.envs.factory import Env
from lightrl.envs.spaces import MASK_KEY
from lightrl.envs.step import map_tree
from lightrl.errors import UsageError
from lightrl.experiments.team_recording import record_team
from lightrl.experiments.watching import Arrays, Watcher, action_arrays, in_task_units, observation_arrays, padded
from lightrl.loading import StoredRun, to_play
from lightrl.networks.modes import eval_mode
from lightrl.policies.base import on_device
from lightrl.policies.rollout import with_privileged
from lightrl.runtime.devices import torch_threads
from lightrl.runtime.seeding import derive_seed, fork_rng

_MOST_ENVS = 64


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
    layers = checks.names("layers", layers)
    with ExitStack() as stack:
        for context in (fork_rng(seed), simulators.one_of_each(), torch_threads(1), eval_mode(algorithm)):
            stack.enter_context(context)
        if isinstance(algorithm, MultiAgent):
            return record_team(algorithm, env, episodes, layers, keys, greedy=greedy, seed=seed, max_steps=max_steps)
        watcher = Watcher(algorithm, layers, stack)
        made = env.make(min(episodes, _MOST_ENVS), seed, like=policy.spaces, or_fewer=True, device=policy.device)
        envs, columns = stack.enter_context(closing(made)), InfoColumns(keys)
        stack.enter_context(envs.as_made())
        envs.info_keys, envs.spaces = keys, replace(envs.spaces, exact=not envs.spaces.on_device)
        while len(played) < episodes:
            first = envs.reset(derive_seed(seed, "recording", len(played)))
            policy.require_fit(envs.spaces, str(env))
            shares = even_shares(episodes - len(played), envs.num_envs)
            moves = play_episodes(policy, envs, first, shares, explore=not greedy, max_steps=max_steps)
            played += _play(algorithm, envs, moves, watcher, columns)
    columns.report_unseen(sum(len(each["reward"]) for each in played), has_had_its_chance=True)
    return padded(played)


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
        arrays |= action_arrays(move.action, algorithm.policy.spaces)
        for prefix, (values, mask) in (("", move.observation), ("next_", step.final_observation)):
            arrays |= observation_arrays(f"{prefix}observation", values, envs.spaces)
            arrays |= {} if mask is None else {prefix + MASK_KEY: mask}
        arrays |= {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated.copy()}
        kept.append(arrays)
        infos.append(step.info)
        for row, episode in move.episodes.items():
            spans.append((row, len(kept) - episode.length, len(kept)))
            arrays["truncated"][row] |= row not in step.metrics
    whole = {name: np.stack([each[name] for each in kept], 1) for name in kept[0]}
    for key in columns.keys:
        whole[f"info/{key}"] = columns.stack(key, [each.get(key, ()) for each in infos], envs.num_envs)
    whole["valid"] = np.ones((envs.num_envs, len(kept)), bool)
    return [{name: values[row, start:end] for name, values in whole.items()} for row, start, end in sorted(spans)]


@torch.inference_mode()
def _inside(algorithm: Any, envs: BatchedEnv, move: Move, watcher: Watcher) -> Arrays:
    policy = algorithm.policy
    given = partial(map_tree, lambda leaf: on_device(leaf[:, None], policy.device))
    inputs, action, seen = given(move.inputs), given(move.action), given(as_float32(move.observation).values)
    if set(policy.preprocessor.privileged.leaves) <= set(envs.spaces.observations.leaves):
        inside = algorithm.inspect(watcher.outputs["trunk"], with_privileged(policy, inputs, seen), action)
    else:
        inside = policy.probabilities(watcher.outputs["trunk"], inputs.mask)
    inside = {key: each[:, 0] for key, each in in_task_units(inside, algorithm).items()} | watcher.take(envs.num_envs)
    inside |= {"state": move.state} if policy.state_size else {}
    return {key: each.numpy(force=True).copy() for key, each in inside.items()}
