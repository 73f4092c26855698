"""Stacks of dense layers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


def dense(inputs: int, outputs: int, gain: float | None) -> nn.Linear:
    """Orthogonal weights of this gain and no bias at first; torch's own initialisation if `gain` is None."""
    layer = nn.Linear(inputs, outputs)
    if gain is not None:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return layer


def hidden_layers(
    inputs: int, widths: Sequence[int], activation: str, gain: float | None = math.sqrt(2)
) -> nn.Sequential:
    pairs = ((dense(*sizes, gain), ACTIVATIONS[activation]()) for sizes in pairwise((inputs, *widths)))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def mlp(inputs: int, widths: Sequence[int], outputs: int, activation: str, output_gain: float | None) -> nn.Sequential:
    layers = hidden_layers(inputs, widths, activation, None if output_gain is None else math.sqrt(2))
    return layers.append(dense((inputs, *widths)[-1], outputs, output_gain))


class _EnsembleLayer(nn.Module):
    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))


class QEnsemble(nn.Module):
    """Several independent Q networks, evaluated in one batched product a layer."""

    def __init__(self, count: int, inputs: int, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        self.count = count
        self.layers = nn.ModuleList(_EnsembleLayer(count, *sizes) for sizes in pairwise((inputs, *widths, 1)))
        self.activation = torch.relu_ if activation == "relu" else ACTIVATIONS[activation]()

    def forward(self, features: Tensor, action: Tensor, *, first: int | None = None) -> Tensor:
        """[count, B, T] values of [B, T, _] inputs; from only the `first` so many networks if given."""
        x = torch.cat([features, action], -1).flatten(0, 1).expand(first or self.count, -1, -1)
        layer: Any
        for depth, layer in enumerate(self.layers):
            weight, bias = layer.weight, layer.bias
            if first not in (None, self.count):
                weight, bias = weight[:first], bias[:first]
            x = torch.baddbmm(bias, self.activation(x) if depth else x, weight)
        return x.view(-1, *action.shape[:2])
