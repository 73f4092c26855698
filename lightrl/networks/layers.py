"""Stacks of dense layers."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

from torch import Tensor, nn

Activation: TypeAlias = str | Callable[[], nn.Module]
ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


class Layers(nn.Sequential):
    """Dense layers and activations, over [..., inputs]."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim <= 2 or not len(self):
            return super().forward(x)
        return super().forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def make_activation(activation: Activation) -> nn.Module:
    return ACTIVATIONS[activation]() if isinstance(activation, str) else activation()


def dense(inputs: int, outputs: int, gain: float | None) -> nn.Linear:
    """Orthogonal weights of this gain and no bias at first; torch's own initialisation if `gain` is None."""
    layer = nn.Linear(inputs, outputs)
    if gain is not None:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return layer


def hidden_layers(
    inputs: int, widths: Sequence[int], activation: Activation, gain: float | None = math.sqrt(2)
) -> Layers:
    pairs = ((dense(*sizes, gain), make_activation(activation)) for sizes in pairwise((inputs, *widths)))
    return Layers(*(layer for pair in pairs for layer in pair))


def mlp(
    inputs: int, widths: Sequence[int], outputs: int, activation: Activation = "relu", output_gain: float | None = None
) -> Layers:
    """A multilayer perceptron from [..., inputs] to [..., outputs], as an `nn.Sequential`.

    Args:
        widths: of the hidden layers.
        activation: "relu", "tanh", "elu", "silu", or a module's class.
        output_gain: if given, weights start orthogonal, and those of the last layer with this gain.
    """
    layers = hidden_layers(inputs, widths, activation, None if output_gain is None else math.sqrt(2))
    return Layers(*layers, dense((inputs, *widths)[-1], outputs, output_gain))


class FirstFeatures(nn.Module):
    """Gives its `module` only the first so many features. This keeps a head blind to those that are for critics."""

    def __init__(self, module: nn.Module, size: int) -> None:
        super().__init__()
        self.module, self.size = module, size

    def forward(self, features: Tensor) -> Tensor:
        return self.module(features[..., : self.size])
