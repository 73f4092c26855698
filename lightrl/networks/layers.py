"""Stacks of dense layers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightrl.fast import kernels
from lightrl.fast.fused import fused_stack


class Dense(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if kernels.is_plain(x) and x.ndim == 2 and kernels.prefers_onednn(x, self.weight.T):
            return fused_stack(x, [None], [self.weight, self.bias])
        return super().forward(x)


class Layers(nn.Sequential):
    """Dense layers and activations, over [..., inputs]."""

    def forward(self, x: Tensor) -> Tensor:
        if not self._modules:
            return x
        if kernels.is_plain(x) and x.numel() and (stack := self.as_fused()):
            return fused_stack(x, *stack)
        return super().forward(x.flatten(0, -2) if x.ndim > 2 else x).view(*x.shape[:-1], -1)

    def as_fused(self) -> tuple[list[str | None], list[Tensor]] | None:
        """Its activations and parameters, if the layers are stock ones without hooks."""
        activations: list[str | None] = []
        parameters: list[Any] = []
        for layer in self:
            if is_hooked(layer):
                return None
            if type(layer) is Dense and len(layer._parameters) == 2:
                activations.append(None)
                parameters += layer._parameters["weight"], layer._parameters["bias"]  # faster than the attributes
            elif type(layer) in _SIMPLE and activations[-1:] == [None]:
                activations[-1] = _SIMPLE[type(layer)]
            else:
                return None
        return activations, parameters


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


_SIMPLE: dict[type, str] = {nn.Tanh: "tanh", nn.ReLU: "relu"}

ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


def dense(inputs: int, outputs: int, gain: float | None) -> Dense:
    """Orthogonal weights of this gain and no bias at first; torch's own initialisation if `gain` is None."""
    layer = Dense(inputs, outputs)
    if gain is not None:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return layer


def hidden_layers(inputs: int, widths: Sequence[int], activation: str, gain: float | None = math.sqrt(2)) -> Layers:
    pairs = ((dense(*sizes, gain), ACTIVATIONS[activation]()) for sizes in pairwise((inputs, *widths)))
    return Layers(*(layer for pair in pairs for layer in pair))


def mlp(inputs: int, widths: Sequence[int], outputs: int, activation: str, output_gain: float | None) -> Layers:
    layers = hidden_layers(inputs, widths, activation, None if output_gain is None else math.sqrt(2))
    return Layers(*layers, dense((inputs, *widths)[-1], outputs, output_gain))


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
        self.activation = ACTIVATIONS[activation]()

    def forward(self, features: Tensor, action: Tensor, *, first: int | None = None) -> Tensor:
        """[count, B, T] values of [B, T, _] inputs; from only the `first` so many networks if given."""
        x, count = torch.cat([features, action], -1), first or self.count
        parameters: list[Any] = [each for layer in self.layers for each in (layer.weight, layer.bias)]
        if count < self.count:
            parameters = [each[:count] for each in parameters]
        if kernels.is_plain(x) and x.numel() and (activation := _SIMPLE.get(type(self.activation))):
            return fused_stack(x, [activation] * (len(self.layers) - 1) + [None], parameters).squeeze(-1)
        x = x.flatten(0, 1).expand(count, -1, -1)
        for depth, (weight, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            x = bias.baddbmm(self.activation(x) if depth else x, weight)
        return x.view(count, *action.shape[:2])
