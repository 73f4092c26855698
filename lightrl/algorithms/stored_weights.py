"""Gives a newly built method the optional modules that some stored weights have, and no others."""

from collections.abc import Collection, Mapping
from typing import cast

from torch import Tensor, nn

from lightrl.networks.normalizers import ObservationScaler, RunningMax
from lightrl.networks.remapping import RemappedLinear
from lightrl.policies.base import Policy
from lightrl.rewards.scalers import RewardRMS


def match_modules(algorithm: nn.Module, weights: Mapping[str, Tensor], settings: Collection[str]) -> None:
    """`settings` names the method's own. A subclass that hides one keeps the normalisers that its run began with."""

    def is_stored(*prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in weights)

    for name, module in list(algorithm.named_modules(remove_duplicate=False)):
        parent, _, attribute = name.rpartition(".")
        if isinstance(module, ObservationScaler) and "normalize_observations" not in settings:
            if not is_stored(f"{name}.moments.", f"{name}.row_moments."):
                module.stop_standardizing()
        elif isinstance(module, RunningMax) or (isinstance(module, RewardRMS) and "normalize_rewards" not in settings):
            if not is_stored(f"{name}."):
                setattr(algorithm.get_submodule(parent), attribute, None)
        elif type(module) is nn.Linear and f"{name}.was_squashed" in weights:
            actions = cast(Policy, algorithm.policy).spaces.actions
            algorithm.set_submodule(name, RemappedLinear(module, actions.options, actions.floats))
