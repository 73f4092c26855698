"""What a diagnosis needs to know of a run beside its metrics. It is measured once, from what is there already."""

import math
from collections.abc import Iterable

from tensordict import TensorDict
from torch.optim import Optimizer

from lightrl.algorithms.base import Algorithm
from lightrl.aliases import Plain
from lightrl.envs.spaces import Spaces, named_leaves

_FEWEST_UNITS = 16
_NO_GRADIENT = 1e-12


def measure_vitals(algorithm: Algorithm, optimizers: Iterable[Optimizer], batch: TensorDict) -> Plain:
    vitals: Plain = {}
    if isinstance(algorithm.spaces, Spaces):
        actions = algorithm.spaces.actions
        if actions.continuous:
            vitals["continuous_actions"] = actions.floats
        elif not (actions.floats or algorithm.spaces.masked):
            vitals["most_entropy"] = sum(map(math.log, actions.choices))
    if algorithm.settings.get("normalize_observations") is False and "observation" in batch:
        floats = [leaf for leaf in named_leaves(batch["observation"]).values() if leaf.is_floating_point()]
        sizes = [leaf.abs().mean((0, 1)).max().item() for leaf in floats if leaf.ndim > 1 and leaf.numel()]
        vitals["largest_input"] = max(sizes, default=0.0)
    return vitals | {"dead_units": max(_dead_shares(algorithm, optimizers), default=0.0)}


def _dead_shares(algorithm: Algorithm, optimizers: Iterable[Optimizer]) -> Iterable[float]:
    """Of each hidden layer. Adam's momentum for a unit's bias fades once no input makes the unit respond."""
    moments = {key: state.get("exp_avg") for each in optimizers for key, state in each.state.items()}
    biases = [(name, each) for name, each in algorithm.named_parameters() if name.endswith(".bias")]
    layers = {name.rsplit(".", 2)[0]: name for name, _ in biases}  # the last of each network, which is its output
    for name, bias in biases:
        if (
            (moment := moments.get(bias)) is not None
            and bias.shape[-1] >= _FEWEST_UNITS
            and name not in layers.values()
        ):
            yield (moment.abs() < _NO_GRADIENT).float().mean().item()
