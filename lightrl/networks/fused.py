"""A stack of dense layers as one step of autograd, on NumPy arrays. In torch the calls cost as much as the sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightrl.networks.kernels import tanh_slope, times_transposed

Activations = Sequence[str | None]  # after each layer: "tanh", "relu" or None


def outputs_of(x: np.ndarray, arrays: Sequence[np.ndarray], activations: Activations) -> list[np.ndarray]:
    """The [N, inputs] input, and then each layer's output. `arrays` alternates weights and biases."""
    outputs = [x]
    for weight, bias, activation in zip(arrays[::2], arrays[1::2], activations, strict=True):
        x = times_transposed(x, weight, bias)
        if activation == "tanh":
            np.tanh(x, out=x)
        elif activation == "relu":
            np.maximum(x, 0, out=x)
        outputs.append(x)
    return outputs


class FusedStack(torch.autograd.Function):
    """From [..., inputs], the activations, and alternating weights and biases."""

    @staticmethod
    @np.errstate(all="ignore")  # the loss's own check names what is not finite
    def forward(ctx: Any, x: Tensor, activations: Activations, *parameters: Tensor) -> Tensor:
        ctx.arrays, ctx.activations = [each.numpy() for each in parameters], activations
        ctx.outputs = outputs_of(x.numpy().reshape(-1, x.shape[-1]), ctx.arrays, activations)
        ctx.save_for_backward(x, *parameters)
        return torch.from_numpy(ctx.outputs[-1].reshape(*x.shape[:-1], -1).copy())  # the caller may write to it

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = ctx.saved_tensors  # which also refuses any that has changed since
        if torch.is_grad_enabled():
            return _differentiable_backward(gradient, x, ctx.activations, parameters)
        outputs, gradients = ctx.outputs, []
        slope, ones = gradient.numpy().reshape(outputs[-1].shape), np.ones(len(outputs[0]), np.float32)
        for depth, activation in reversed(list(enumerate(ctx.activations))):
            if activation is not None:
                output = outputs[depth + 1]
                slope = tanh_slope(slope, output) if activation == "tanh" else slope * (output > 0)
            gradients += [
                torch.from_numpy(ones.dot(slope)),
                torch.from_numpy(times_transposed(slope.T, outputs[depth].T)),
            ]
            if depth or x.requires_grad:
                slope = times_transposed(slope, ctx.arrays[2 * depth].T)
        return torch.from_numpy(slope.reshape(x.shape)) if x.requires_grad else None, None, *reversed(gradients)


def _differentiable_backward(
    gradient: Tensor, x: Tensor, activations: Activations, parameters: list[Tensor]
) -> tuple[Tensor | None, ...]:
    """For a second derivative, as in a gradient penalty."""
    y = x
    for weight, bias, activation in zip(parameters[::2], parameters[1::2], activations, strict=True):
        y = torch.nn.functional.linear(y, weight, bias)
        y = y if activation is None else getattr(y, activation)()
    found = iter(torch.autograd.grad(y, [p for p in (x, *parameters) if p.requires_grad], gradient, create_graph=True))
    of_x, *others = (next(found) if each.requires_grad else None for each in (x, *parameters))
    return of_x, None, *others
