"""`lightrl record`: whole episodes, with what went on inside the agent at each step."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.offline import Offline
from lightrl.collect.actor import Actor
from lightrl.collect.info import InfoColumns
from lightrl.config import checks
from lightrl.envs import simulators
from lightrl.envs.batched import BatchedEnv, Observation, Step
from lightrl.envs.dialects import first_tensor
from lightrl.envs.factory import Env
from lightrl.envs.spaces import MASK_KEY, map_leaves, named_leaves
from lightrl.errors import UsageError, suggest
from lightrl.loading import StoredRun, to_play
from lightrl.networks.modes import eval_mode
from lightrl.policies.base import Policy, on_device
from lightrl.rewards.scalers import RewardRMS
from lightrl.runtime.devices import torch_threads
from lightrl.runtime.seeding import borrowed_globals, derive_seed

Arrays = dict[str, np.ndarray]
_MOST_ENVS = 64
_IN_REWARD_UNITS = {"value", "q", "quantiles", "atoms"}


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
    with ExitStack() as stack:
        for context in (borrowed_globals(seed), simulators.one_of_each(), torch_threads(1), eval_mode(algorithm)):
            stack.enter_context(context)
        watcher = _Watcher(algorithm, checks.names("layers", layers), stack)
        made = env.make(min(episodes, _MOST_ENVS), seed, like=policy.spaces, or_fewer=True, device=policy.device)
        envs, columns = stack.enter_context(closing(made)), InfoColumns(keys)
        stack.enter_context(envs.as_made())
        envs.info_keys, envs.spaces = keys, replace(envs.spaces, exact=not envs.spaces.on_device)
        while len(played) < episodes:
            steps = _steps(algorithm, envs, str(env), derive_seed(seed, "recording", len(played)), greedy, watcher)
            played += _cut_into_episodes(steps, envs.num_envs, episodes - len(played), max_steps, columns)
    columns.report_unseen(sum(len(each["reward"]) for each in played), has_had_its_chance=True)
    longest = max(len(each["reward"]) for each in played)
    arrays = {name: np.zeros((episodes, longest, *each.shape[1:]), each.dtype) for name, each in played[0].items()}
    for number, episode in enumerate(played):
        for name, values in episode.items():
            arrays[name][number, : len(values)] = values
    return arrays


def opened(run: Any, env: Any, trust: bool) -> tuple[Any, Env]:
    stored = None if isinstance(run, Algorithm) else StoredRun(run, trust=trust)
    algorithm = run if stored is None else stored.algorithm()
    if not hasattr(algorithm, "policy"):
        raise UsageError(f"This {type(algorithm).__name__} has no trained policy to record.")
    if not isinstance(algorithm.policy, Policy):
        raise UsageError("A recording is of a single agent. For several, step the environment with policy.act.")
    if env is None and stored is None:
        raise UsageError("An algorithm does not know its environment. Pass env, or a run folder.")
    played = to_play(stored.env_to_score() if env is None and stored else env)
    return algorithm, algorithm.as_logged(played) if isinstance(algorithm, Offline) else played


class _Watcher:
    """Keeps the first output of each watched module in a step."""

    def __init__(self, algorithm: Any, layers: Sequence[str], stack: ExitStack) -> None:
        self.layers, self.outputs = layers, dict[str, Any]()
        known: dict[str, nn.Module] = {}
        for owner in (algorithm, algorithm.policy.trunk, algorithm.policy):
            known |= {name: module for name, module in owner.named_modules() if name}
        for name in set(layers) - known.keys():
            raise UsageError(f"The agent has no layer {name!r}. {suggest(name, known)}")
        for name in ("trunk", *layers):
            stack.enter_context(known[name].register_forward_hook(partial(self._keep, name)))

    def _keep(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if name not in self.outputs and (tensor := first_tensor(output)) is not None:
            self.outputs[name] = tensor.detach().clone()  # a later layer may work in place

    def take(self, rows: int) -> dict[str, Tensor]:
        outputs, self.outputs, found = self.outputs, {}, {}
        for name in self.layers:
            if (output := outputs.get(name)) is None or rows not in output.shape[:2]:
                raise UsageError(f"The layer {name!r} gives no tensor for each step as the agent acts. Name another.")
            is_ensemble = name.startswith("critics") and output.ndim == 3
            output = output.transpose(0, 1) if is_ensemble or len(output) != rows else output
            found[f"layer/{name}"] = output[:, 0] if output.ndim == 3 and output.shape[1] == 1 else output
        return found


def _steps(
    algorithm: Any, envs: BatchedEnv, name: str, seed: int, greedy: bool, watcher: _Watcher
) -> Iterator[tuple[Arrays, Step]]:
    policy, obs = algorithm.policy, envs.reset(seed)
    policy.require_fit(envs.spaces, name)
    actor, actions = Actor(policy, _as_read(obs), envs.num_envs), policy.spaces.actions
    has_all = set(policy.perception.privileged.leaves) <= set(envs.spaces.observations.leaves)
    while True:
        inputs, action = actor.inputs, actor.act(explore=not greedy)[0]
        if has_all and policy.spaces.privileged:
            inputs = inputs._replace(
                observation=inputs.observation | policy.perception.for_critics(_as_read(obs).observation)
            )
        with torch.inference_mode():
            given = inputs.map(lambda leaf: on_device(leaf[:, None], policy.device))
            features, chosen = watcher.outputs["trunk"], on_device(action[:, None], policy.device)
            inside = (
                algorithm.inspect(features, given, chosen) if has_all else policy.probabilities(features, given.mask)
            )
        if hasattr(algorithm, "reward_pipeline") and isinstance(size := algorithm.reward_pipeline.scaler, RewardRMS):
            inside |= {key: inside[key] * size.unit for key in inside.keys() & _IN_REWARD_UNITS}
        inside = {key: each[:, 0] for key, each in inside.items()} | watcher.take(envs.num_envs)
        inside |= {"state": actor.core_state} if policy.state_size else {}
        step = envs.step(actions.to_env(action))
        parts = zip(actions.parts, actions.split(action), strict=True)
        row = {f"action/{key}": part.to_env(own) for key, (part, own) in parts} or {"action": actions.to_env(action)}
        row |= _as_given("observation", obs, envs) | _as_given("next_observation", step.final_obs, envs)
        row |= {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
        row |= {} if obs.mask is None else {MASK_KEY: obs.mask, f"next_{MASK_KEY}": step.final_obs.mask}
        yield row | {key: each.numpy(force=True).copy() for key, each in inside.items()}, step
        actor.observe(step._replace(final_obs=_as_read(step.final_obs), next_obs=_as_read(step.next_obs)))
        obs = step.next_obs


def _as_read(obs: Observation) -> Observation:
    rounded = map_leaves(lambda leaf: leaf.astype(np.float32) if leaf.dtype == np.float64 else leaf, obs.observation)
    return obs._replace(observation=rounded)


def _as_given(prefix: str, obs: Observation, envs: BatchedEnv) -> Arrays:
    starts = envs.spaces.observations.starts
    leaves = named_leaves(obs.observation).items()
    return {f"{prefix}/{name}".rstrip("/"): leaf + starts[name] if name in starts else leaf for name, leaf in leaves}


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
