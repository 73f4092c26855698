"""`lightrl record`: whole episodes, with what went on inside the agent at each step."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.multi_agent import MultiAgent
from lightrl.algorithms.offline import Offline
from lightrl.collect.actor import Actor
from lightrl.collect.info import InfoColumns
from lightrl.config import checks
from lightrl.envs import simulators
from lightrl.envs.batched import BatchedEnv, Observation, Step
from lightrl.envs.factory import Env
from lightrl.envs.spaces import MASK_KEY, map_leaves
from lightrl.errors import UsageError
from lightrl.experiments.team_recording import record_team
from lightrl.experiments.watching import Arrays, Watcher, action_arrays, in_task_units, observation_arrays, padded
from lightrl.loading import StoredRun, to_play
from lightrl.networks.modes import eval_mode
from lightrl.policies.base import on_device
from lightrl.runtime.devices import torch_threads
from lightrl.runtime.seeding import derive_seed, fork_rng

_MOST_ENVS = 64


def record_episodes(
    run: Algorithm | str | os.PathLike[str],
    env: Any = None,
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
            steps = _steps(algorithm, envs, str(env), derive_seed(seed, "recording", len(played)), greedy, watcher)
            played += _cut_into_episodes(steps, envs.num_envs, episodes - len(played), max_steps, columns)
    columns.report_unseen(sum(len(each["reward"]) for each in played), has_had_its_chance=True)
    return padded(played)


def opened(run: Any, env: Any, trust: bool) -> tuple[Any, Env]:
    stored = None if isinstance(run, Algorithm) else StoredRun(run, trust=trust)
    algorithm = run if stored is None else stored.algorithm()
    if not hasattr(algorithm, "policy"):
        raise UsageError(f"This {type(algorithm).__name__} has no trained policy to record.")
    if env is None and stored is None:
        raise UsageError("An algorithm does not know its environment. Pass env, or a run folder.")
    played = to_play(stored.env_to_score() if env is None and stored else env)
    return algorithm, algorithm.as_logged(played) if isinstance(algorithm, Offline) else played


def _steps(
    algorithm: Any, envs: BatchedEnv, name: str, seed: int, greedy: bool, watcher: Watcher
) -> Iterator[tuple[Arrays, Step]]:
    policy, obs = algorithm.policy, envs.reset(seed)
    policy.require_fit(envs.spaces, name)
    actor, actions = Actor(policy, _as_read(obs), envs.num_envs), policy.spaces.actions
    has_all = set(policy.preprocessor.privileged.leaves) <= set(envs.spaces.observations.leaves)
    while True:
        inputs, action = actor.inputs, actor.act(explore=not greedy)[0]
        if has_all and policy.spaces.privileged:
            inputs = inputs._replace(
                observation=inputs.observation | policy.preprocessor.for_critics(_as_read(obs).observation)
            )
        with torch.inference_mode():
            given = inputs.map(lambda leaf: on_device(leaf[:, None], policy.device))
            features, chosen = watcher.outputs["trunk"], on_device(action[:, None], policy.device)
            inside = (
                algorithm.inspect(features, given, chosen) if has_all else policy.probabilities(features, given.mask)
            )
        inside = {key: each[:, 0] for key, each in in_task_units(inside, algorithm).items()}
        inside |= watcher.take(envs.num_envs)
        inside |= {"state": actor.core_state} if policy.state_size else {}
        step = envs.step(actions.to_env(action))
        row = action_arrays(action, policy.spaces) | observation_arrays("observation", obs.observation, envs.spaces)
        row |= observation_arrays("next_observation", step.final_obs.observation, envs.spaces)
        row |= {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
        masks = {MASK_KEY: obs.mask, f"next_{MASK_KEY}": step.final_obs.mask}
        row |= {key: mask for key, mask in masks.items() if mask is not None}
        yield row | {key: each.numpy(force=True).copy() for key, each in inside.items()}, step
        actor.observe(step._replace(final_obs=_as_read(step.final_obs), next_obs=_as_read(step.next_obs)))
        obs = step.next_obs


def _as_read(obs: Observation) -> Observation:
    rounded = map_leaves(lambda leaf: leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf, obs.observation)
    return obs._replace(observation=rounded)


def _cut_into_episodes(
    steps: Iterator[tuple[Arrays, Step]], rows: int, wanted: int, max_steps: int, columns: InfoColumns
) -> list[Arrays]:
    """Each row plays a fixed share, so that short episodes are not favoured. One whose episode is cut plays no more."""
    owed, lengths = wanted // rows + (np.arange(rows) < wanted % rows), np.zeros(rows, int)
    kept, infos, spans = [], [], []
    while owed.any():
        arrays, step = next(steps)
        kept.append(arrays)
        infos.append(step.info or {})
        lengths += 1 if step.idle is None else ~step.idle
        for row in [*step.metrics, *np.flatnonzero(lengths >= max_steps).tolist()]:
            if owed[row] and lengths[row]:
                spans.append((row, slice(len(kept) - lengths[row], len(kept))))
                owed[row] = owed[row] - 1 if row in step.metrics else 0
                arrays["truncated"][row] |= row not in step.metrics
            lengths[row] = 0
    whole = {name: np.stack([each[name] for each in kept], 1) for name in kept[0]}
    whole |= {f"info/{key}": columns.stack(key, [each.get(key, ()) for each in infos], rows) for key in columns.keys}
    whole["valid"] = np.ones((rows, len(kept)), bool)
    return [
        {name: values[span] for name, values in whole.items()}
        for span in sorted(spans, key=lambda s: (s[0], s[1].start))
    ]
