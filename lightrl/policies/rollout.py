"""From what a policy perceived and did to the keys of a rollout, which docs/architecture.md lists."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lightrl.envs.history import library_of
from lightrl.envs.spaces import MASK_KEY, Tree, map_leaves, named_leaves
from lightrl.envs.step import where_rows
from lightrl.errors import UsageError
from lightrl.functional.sequences import STATE_PIECES, spread_states
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import LOG_PROB, Policy

_INPUT_KEYS = ("observation", "is_init", "feedback", MASK_KEY)
_OWN_KEYS = {*_INPUT_KEYS, "action", "weight", "state", STATE_PIECES, "next", "collector"}


class Transitions(NamedTuple):
    """Arrays or tensors with one leading shape, which for a rollout is [B, T]. The flags are those of a `Step`.

    Attributes:
        inputs: what the policy's networks read, with any privileged leaves.
        next_inputs: the same after the step, before any reset.
        state: the core's before the step. In a rollout, a large one is that before each sequence.
    """

    inputs: PolicyInput
    action: Tree
    extras: dict[str, Tree]
    next_inputs: PolicyInput
    reward: Tree
    terminated: Tree
    truncated: Tree
    valid: Tree = None
    has_final: Tree = None
    info: dict[str, Tree] = {}
    state: Tree = None
    next_state: Tree = None


def build_rollout(policy: Policy, steps: Transitions, *, needs_log_prob: bool = False) -> dict[str, Tree]:
    """Nested dicts. A step that is not valid becomes an episode of its own, which pays and weighs nothing."""
    if taken := _OWN_KEYS.intersection(steps.extras):
        raise UsageError(f"The policy's extra {min(taken)!r} is already a key of rollouts. Give it another name.")
    if needs_log_prob and LOG_PROB not in steps.extras:
        raise UsageError(f"An on-policy method needs the extra {LOG_PROB!r}. Have the policy's `choose` return it.")
    library, reward, terminated = library_of(steps.reward), steps.reward, steps.terminated
    zeros = library.zeros(reward.shape, dtype=library.float32, device=reward.device)
    weight = zeros + 1
    if steps.valid is not None:
        weight, reward = library.where(steps.valid, weight, zeros), library.where(steps.valid, reward, zeros)
        terminated = terminated | ~steps.valid
    truncated = steps.truncated & ~terminated
    now = {**_keyed(steps.inputs), "action": steps.action, LOG_PROB: zeros, "weight": weight, **steps.extras}
    after = {"reward": reward, "terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    next_inputs, next_state = steps.next_inputs, steps.next_state
    if steps.has_final is not None:
        # Such a step repeats its own inputs, so that a value is bootstrapped from those and never from a reset.
        after["lost"] = lost = truncated & ~steps.has_final
        if policy.preprocessor.is_recurrent or policy.preprocessor.kept:
            next_inputs = where_rows(lost, steps.inputs, next_inputs)
            next_state = None if next_state is None else where_rows(lost, steps.state, next_state)
    if steps.info:
        after["info"] = steps.info
    if steps.state is not None and policy.trunk.has_large_state:
        now[STATE_PIECES] = spread_states(torch.as_tensor(steps.state), reward.shape[1] // steps.state.shape[1])
    elif steps.state is not None:
        now["state"], after["state"] = steps.state, next_state
    return now | {"next": _keyed(next_inputs) | after}


def _keyed(inputs: PolicyInput) -> dict[str, Tree]:
    return {key: each for key, each in zip(_INPUT_KEYS, inputs, strict=True) if each is not None}


def with_privileged(policy: Policy, inputs: PolicyInput, observation: Tree) -> PolicyInput:
    """Adds the leaves of the environment's [B, T] `observation` that only critics see."""
    if not policy.spaces.privileged:
        return inputs
    shape = inputs.is_init.shape
    hidden = policy.preprocessor.for_critics(map_leaves(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), observation))
    hidden = map_leaves(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), hidden)
    return inputs._replace(observation=inputs.observation | hidden)


def require_same_extras(steps: Sequence[Mapping[str, object]]) -> None:
    for extras in steps:
        if extras.keys() != steps[0].keys():
            name = min(extras.keys() ^ steps[0].keys())
            raise UsageError(f"The policy gave the extra {name!r} at only some steps. Give it at every step.")


def find_non_finite(reward: np.ndarray, *observations: Tree) -> tuple[str, np.ndarray] | None:
    """The name and the values of the first of these arrays that holds a NaN or an infinity."""
    for observation in observations:
        for name, leaf in named_leaves(observation).items():
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                return f"observation {name}".strip(), leaf
    return None if np.isfinite(reward).all() else ("reward", reward)
