"""A warm start: a new run takes another's weights, and acts as that one did or is refused."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.multi_agent import MultiAgent
from lightrl.algorithms.stored_weights import match_modules
from lightrl.config import serialization, trust
from lightrl.engine.converting import ARCHITECTURE, convert_policy, network_settings, stored_settings
from lightrl.errors import UsageError
from lightrl.networks.layers import ACTIVATIONS
from lightrl.policies.base import Policy
from lightrl.storage import layout
from lightrl.storage.checkpoint import Checkpoint, read_newest_whole

_HEADS = ("dueling", "atoms", "quantiles", "privileged_keys", "groups")
_UNITS_OF_VALUES = ("normalize_rewards", "reward_scale", "v_min", "v_max")
# The tensors that these settings start. Any other setting starts the method's own tensor of its name, or of its log.
_STARTED_BY = {
    "initial_std": r"\.log_std$",
    "weight_noise": r"\.deviation\.(weight|bias)$",
    "v_min": r"\.support$",
    "v_max": r"\.support$",
    "lr": r"(^|\.)lr_scale$",
}
_ACTS = re.compile(r"policy\.(present\.\d+\.)?(trunk|head)\b")


def adopt_networks(run: Path | None, algorithm: Algorithm) -> list[str]:
    """The method takes the run's network settings, but for those that it was given."""
    if run is None or algorithm.spaces is not None:
        return []
    stored = read_newest_whole(layout.find_checkpoint(run))[0]
    names = [*ARCHITECTURE, *_HEADS, "squash_mean", "action_bound"]
    if _class_name(stored) == type(algorithm).__qualname__:
        names += _UNITS_OF_VALUES
    with trust.distrusting(run):
        adopted = {
            name: serialization.decode(value)
            for name, value in stored_settings(stored).items()
            if name in names
            and name in algorithm._defaults.keys() - algorithm._given.keys()
            and _comparable(name, value) != _comparable(name, serialization.encode(algorithm._defaults[name]))
        }
    adopted = {name: value for name, value in adopted.items() if not isinstance(value, serialization.Missing)}
    if not adopted:
        return []
    algorithm._reconstruct(**adopted)
    taken = ", ".join(f"{name}={each}" for name, each in adopted.items())
    return [f"These settings were taken from {run}, so that its weights can be used: {taken}."]


def start_from(run: Path, algorithm: Algorithm) -> list[str]:
    """Takes each module whose stored tensors all fit. Returns what the user is to be told."""
    stored, notices = read_newest_whole(layout.find_checkpoint(run))
    notices.append(f"Starting from the weights that {run} had after {stored.clock['frames']:,} frames.")
    weights = dict(stored.weights)
    is_same_task = convert_policy(algorithm, stored, weights, notices)
    _match_policy(algorithm, weights)

    ours, theirs = _by_module(algorithm.state_dict()), _by_module(weights)
    fitting = [module for module, shapes in ours.items() if shapes.items() <= theirs.get(module, {}).items()]
    trained = _by_module(dict(algorithm.named_parameters(remove_duplicate=False)))
    unfit = [module for module in trained if module not in fitting and not module.startswith("target_")]
    if not trained.keys() & fitting:
        raise UsageError("None of the weights in init_from fit. Use that run's method and network settings.")
    if any(map(_ACTS.match, ours)):
        _refuse_acting_otherwise(algorithm, stored, is_whole=not any(map(_ACTS.match, unfit)), is_same=is_same_task)

    is_given = _started_by_given_settings(algorithm, stored)
    taken = {name: weights[name] for module in fitting for name in ours[module] if not is_given.search(name)}
    algorithm.load_state_dict(taken, strict=False)
    for learner in algorithm.members.values() if isinstance(algorithm, MultiAgent) else [algorithm]:
        if hasattr(learner, "update_targets"):
            learner.update_targets(1.0)

    if unfit:
        notices.append(f"These did not fit, and start afresh: {_by_network(unfit, trained)}.")
    left_over = [module for module, shapes in theirs.items() if module not in ours and any(shapes.values())]
    if left_over := [module for module in left_over if not module.startswith("target_")]:
        notices.append(f"These have no place here, and are left out: {_by_network(left_over, theirs)}.")
    return notices


def _match_policy(algorithm: Algorithm, weights: dict[str, Tensor]) -> None:
    """The policy gets the run's optional modules. Those that only learning uses stay as the settings say."""
    own = algorithm.state_dict()
    if any(".core." in name for name in weights) and not any(".largest_reward." in name for name in weights):
        own = {name: each for name, each in own.items() if ".largest_reward." not in name}
    match_modules(algorithm, own | weights, algorithm.settings)


def _refuse_acting_otherwise(algorithm: Algorithm, stored: Checkpoint, *, is_whole: bool, is_same: bool) -> None:
    """Parts of a policy may start afresh only where the user has asked for another task or another network."""
    ours, theirs = serialization.encode(algorithm.settings) | network_settings(algorithm), stored_settings(stored)
    unused = {"max_elements", "max_edges"}
    for policy in (each for each in algorithm.modules() if isinstance(each, Policy)):
        unused |= algorithm.architecture.unused_settings(policy.spaces).keys()
    changed = [
        name
        for name in (*ARCHITECTURE, *_HEADS)
        if name in ours.keys() & theirs.keys() - unused
        and _comparable(name, ours[name]) != _comparable(name, theirs[name])
    ]
    for name in changed if is_whole else ():
        is_opaque = name in ("encoder", "core") and serialization.mentions_user_code([ours[name], theirs[name]])
        if name in ARCHITECTURE and not is_opaque:
            before, now = serialization.as_text(theirs[name]), serialization.as_text(ours[name])
            raise UsageError(
                f"The weights in init_from were trained with {name}={before}, and would act otherwise with {now}. "
                f"Leave {name} out, or give it that value."
            )
    classes = [{"$class": stored.algorithm["$class"]}, {"$class": serialization.qualified_name(type(algorithm))}]
    if is_same and not (is_whole or changed or serialization.mentions_user_code(classes)):
        raise UsageError(
            f"{type(algorithm).__name__} arranges its policy's layers otherwise than the {_class_name(stored)} in "
            f"init_from, so it could not act as that did. Go on with another method, such as {_class_name(stored)}."
        )


def _comparable(name: str, encoded: object) -> str:
    """An activation's name is its class, a lone item is a tuple of one, and a class is known by its own name."""
    if name == "activation" and isinstance(encoded, str) and encoded in ACTIVATIONS:
        return ACTIVATIONS[encoded].__name__
    return serialization.as_text(encoded).rpartition(":")[2].strip("()")


def _started_by_given_settings(algorithm: Algorithm, stored: Checkpoint) -> re.Pattern[str]:
    """A setting that is not given counts too, where it is a tensor that does not learn."""
    frozen = [name for name, each in algorithm.named_parameters(recurse=False) if not each.requires_grad]
    names = [*algorithm._given, *algorithm._fixed, *(name.removeprefix("log_") for name in frozen)]
    settings = [name for name in names if name in (*algorithm.settings, *algorithm._fixed)]
    patterns = [_STARTED_BY.get(name, rf"^(learners\.\d+\.)?(log_)?{name}$") for name in settings]
    if algorithm.settings.get("normalize_rewards") != stored.algorithm["settings"].get("normalize_rewards"):
        patterns.append(r"(^|\.)reward_pipeline\.scaler\.")
    return re.compile("|".join(patterns) or "^$")


def _class_name(stored: Checkpoint) -> str:
    return stored.algorithm["$class"].rpartition(":")[2]


def _by_module(tensors: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Their shapes. A tensor that the method or its policy holds itself counts as a module."""
    shapes: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        module = name.rpartition(".")[0]
        shapes.setdefault(name if module in ("", "policy") else module, {})[name] = getattr(tensor, "shape", None)
    return shapes


def _by_network(some: list[str], modules: Iterable[str]) -> str:
    """A network's name in place of those of all its modules."""
    partly = {module.partition(".")[0] for module in modules if module not in some}
    networks = (name if name.partition(".")[0] in partly else name.partition(".")[0] for name in some)
    return ", ".join(dict.fromkeys(networks))
