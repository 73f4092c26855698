"""Puts stored weights into a method."""

from collections.abc import Collection, Mapping
from typing import Any, cast

from torch import Tensor, nn

from lightrl.aliases import StateDict
from lightrl.errors import UsageError
from lightrl.networks.normalizers import ObservationScaler, RunningMax
from lightrl.networks.remapping import RemappedLinear
from lightrl.policies.base import Policy
from lightrl.rewards.scalers import RewardRMS
from lightrl.runtime.clock import Clock
from lightrl.runtime.seeding import fork_rng
from lightrl.storage.checkpoint import Checkpoint


def restore(algorithm: Any, checkpoint: Checkpoint) -> None:
    """Gives it the stored weights and clock. If need be it is built first, and what was frozen is frozen again."""
    is_new = algorithm.spaces is None
    take_weights(algorithm, algorithm.problem.stored_spaces(checkpoint), checkpoint.weights)
    if is_new and checkpoint.frozen:
        algorithm.frozen_as_built.changed(checkpoint.frozen["now"]).apply(algorithm)
    algorithm.clock = Clock(**checkpoint.clock)
    algorithm._first_given = checkpoint.first_given
    algorithm.on_load_checkpoint(checkpoint.lightning)


def take_weights(algorithm: Any, spaces: object, weights: StateDict) -> None:
    with fork_rng(0):  # loading a policy in the middle of a run must not change the run
        algorithm.ensure_built(spaces)
    match_modules(algorithm, weights, algorithm.settings)
    try:
        algorithm.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise UsageError(
            f"The stored weights do not fit these settings; keep the run's own network. {detail}"
        ) from error


def match_modules(algorithm: nn.Module, weights: Mapping[str, Tensor], settings: Collection[str]) -> None:
    """Gives a newly built method the optional modules that the weights have, and no others.

    `settings` names the method's own. A subclass that hides one keeps the normalisers that its run began with.
    """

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
