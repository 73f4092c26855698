"""Restates a stored policy's weights for another method or other bounds, so that they give the same actions."""

import inspect
import math
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import Tensor, nn

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.grouping import group_agents
from lightrl.aliases import Settings
from lightrl.config import serialization
from lightrl.envs.actions import ActionCodec
from lightrl.envs.spaces import Spaces
from lightrl.envs.teams import TeamSpaces
from lightrl.errors import UsageError
from lightrl.networks.architecture import Architecture
from lightrl.networks.layers import FirstFeatures
from lightrl.policies.base import Policy
from lightrl.policies.heads import BoundedPolicy, GreedyPolicy, SquashedPolicy
from lightrl.policies.team import TeamPolicy
from lightrl.storage.checkpoint import Checkpoint

ARCHITECTURE = tuple(inspect.signature(Architecture).parameters)
_USUAL_STD = 0.3  # for a policy that explores by a deviation, from one that had none
_SAME_SPACES = "Give the environment the spaces of that run, or train that run again with this environment as eval_env."


def network_settings(algorithm: Algorithm) -> Settings:
    """Encoded, as they are in force. A subclass may have fixed some that are not among its settings."""
    if not hasattr(algorithm, "architecture"):
        return {}
    found = {name: getattr(algorithm.architecture, name) for name in ARCHITECTURE}
    return serialization.encode(found | {"squash_mean": _squashes(getattr(algorithm, "policy", None))})


def stored_settings(stored: Checkpoint) -> Settings:
    """The method's, encoded, with `network_settings` among them."""
    settings = stored.algorithm["settings"] | stored.networks
    if "action" in stored.spaces and not stored.networks:  # before format 3
        actions = Spaces.from_plain(stored.spaces).actions
        is_clone = stored.env["$class"].endswith(":Dataset") and actions.bounded
        settings.setdefault("squash_mean", bool(actions.floats) and (is_clone or "policy.warming_up" in stored.weights))
    return settings


def convert_policy(algorithm: Algorithm, stored: Checkpoint, weights: dict[str, Tensor], notices: list[str]) -> bool:
    """Changes the `weights` in place. Returns whether observations and actions have the sizes that they had."""
    policy, settings = getattr(algorithm, "policy", None), stored_settings(stored)
    if isinstance(policy, TeamPolicy) and "agents" in stored.spaces:
        return _check_team(policy, TeamSpaces.from_plain(stored.spaces), settings)
    if not (isinstance(policy, Policy) and "action" in stored.spaces):
        return False
    theirs = Spaces.from_plain(stored.spaces).read_like(policy.spaces)
    is_assumed = theirs.on_device and "action_bound" in settings
    theirs = replace(theirs, action_bound=settings.get("action_bound") or (1.0 if is_assumed else None))
    sees_alike, acts_alike = _sees_alike(theirs, policy.spaces), _acts_alike(theirs.actions, policy.spaces.actions)
    if acts_alike and policy.spaces.actions.floats:
        notices += _remap_actions(policy, theirs.actions, weights, was_squashed=settings.get("squash_mean", False))
        _match_deviations(policy, weights)
    return sees_alike and acts_alike


def _squashes(policy: object) -> bool:
    return isinstance(policy, BoundedPolicy) or bool(getattr(policy, "squash_mean", False))


def _misread(difference: str | None) -> UsageError:
    return UsageError(f"The weights in init_from would fit, but mean something else here: {difference}. {_SAME_SPACES}")


def _sees_alike(theirs: Spaces, ours: Spaces) -> bool:
    """False if the observation has another size. One of the same size that is laid out otherwise is refused."""
    before, now = (sum(map(flatdim, each.observations.leaves.values())) for each in (theirs, ours))
    if before != now:
        return False
    if difference := replace(theirs, action=ours.action, masked=ours.masked).difference(ours):
        raise _misread(difference)
    if str(theirs.observations.starts) != str(ours.observations.starts):
        raise _misread(f"the observation was {theirs.observation} and is {ours.observation}")
    return True


def _acts_alike(theirs: ActionCodec, ours: ActionCodec) -> bool:
    """As `_sees_alike`. The bounds of continuous actions may differ."""
    if (theirs.options, theirs.floats) != (ours.options, ours.floats):
        return False
    layouts = [
        [(path, part.space.shape if part.continuous else part.space) for path, part in _parts(each).items()]
        for each in (theirs, ours)
    ]
    if layouts[0] != layouts[1]:
        raise _misread(f"the actions were {theirs.space} and are {ours.space}")
    return True


def _check_team(policy: TeamPolicy, theirs: TeamSpaces, settings: Settings) -> bool:
    """A group's weights are found by its place among the groups."""
    groups = list(group_agents(serialization.decode(settings.get("groups", "shared")), theirs).values())
    places = {agent: place for place, agents in enumerate(groups) for agent in agents}
    is_alike = len(groups) == len(policy.agents)
    for place, (agents, before) in enumerate(zip(policy.agents.values(), groups, strict=False)):
        if moved := [agent for agent in agents if places.get(agent, place) != place]:
            raise UsageError(f"In init_from, {moved[0]} had another policy. Keep that run's groups, in their order.")
        own, other = policy.spaces.agents[agents[0]], theirs.agents[before[0]]
        is_alike &= _sees_alike(other, own) & _acts_alike(other.actions, own.actions)
        if is_alike and other.action != own.action:
            raise _misread(f"the actions of {agents[0]} were {other.action} and are {own.action}")
    return is_alike


def _parts(actions: ActionCodec) -> dict[str, ActionCodec]:
    return dict(actions.parts) or {"": actions}


def _ranges(actions: ActionCodec) -> tuple[np.ndarray, np.ndarray]:
    """The middle and the half width of each continuous action."""
    parts = [part for part in _parts(actions).values() if part.continuous]
    return np.concatenate([part._middle for part in parts]), np.concatenate([part._half_range for part in parts])


def _last_layer(policy: Policy) -> str | None:
    """The name of the linear layer that gives the head's outputs, if there is one."""
    head, name = policy.head, "policy.head"
    if isinstance(head, FirstFeatures):
        head, name = head.module, f"{name}.module"
    if isinstance(head, nn.Sequential):
        child, head = list(head.named_children())[-1]
        name = f"{name}.{child}"
    return name if isinstance(head, nn.Linear) else None


def _remap_actions(policy: Policy, theirs: ActionCodec, weights: dict[str, Tensor], *, was_squashed: bool) -> list[str]:
    ours, layer = policy.spaces.actions, _last_layer(policy)
    (old_middle, old_half), (middle, half) = _ranges(theirs), _ranges(ours)
    has_moved = not (np.array_equal(old_middle, middle) and np.array_equal(old_half, half))
    if not has_moved and was_squashed == _squashes(policy) and np.array_equal(theirs.unit_limit, ours.unit_limit):
        return []
    reads_actions = policy.trunk.core is not None and "action" in policy.trunk.core_inputs
    is_remapped = any(name.endswith(".was_squashed") for name in weights)
    if layer is None or is_remapped or isinstance(policy, GreedyPolicy) or (has_moved and reads_actions):
        if has_moved:
            raise _misread(f"the actions were {theirs.space} and are {ours.space}")
        raise UsageError("Only one of this method and that of init_from squashes its actions. Go on with that method.")
    half = np.where(half > 0, half, 1)
    scale = torch.tensor(old_half / half, dtype=torch.float32)
    remap = {
        "was_squashed": torch.tensor(was_squashed),
        "is_squashed": torch.tensor(_squashes(policy)),
        "limit": torch.tensor(theirs.unit_limit),
        "scale": scale,
        "shift": torch.tensor((old_middle - middle) / half, dtype=torch.float32),
        "gain": torch.zeros(ours.floats),
    }
    for name in (layer, layer.replace("policy.head", "target_head")):
        weights |= {f"{name}.{key}": tensor for key, tensor in remap.items()}
    if "policy.log_std" in weights:
        weights["policy.log_std"] = weights["policy.log_std"] + scale.where(scale > 0, 1.0).log()
    if not has_moved:
        return []
    for name in [name for name in weights if name.startswith(("critics.", "target_critics."))]:
        del weights[name]  # they read actions by the old bounds
    return [f"Its actions were {theirs.space}. They keep their size here, and can learn to use the new bounds."]


def _match_deviations(policy: Policy, weights: dict[str, Tensor]) -> None:
    """The head of SAC gives the logarithms of the deviations after the means. Other heads give only the means."""
    layer, count = _last_layer(policy), policy.spaces.actions.size
    if (matrix := weights.get(f"{layer}.weight")) is None or (bias := weights.get(f"{layer}.bias")) is None:
        return
    if isinstance(policy, SquashedPolicy) and len(bias) == count:
        log_std = weights.pop("policy.log_std", torch.full_like(bias, math.log(_USUAL_STD)))
        matrix, bias = torch.cat([matrix, torch.zeros_like(matrix)]), torch.cat([bias, log_std])
    elif not isinstance(policy, SquashedPolicy) and len(bias) == 2 * count:
        matrix, bias = matrix[:count], bias[:count]
    weights[f"{layer}.weight"], weights[f"{layer}.bias"] = matrix, bias
