"""A stack of dense layers as one step of autograd. Layer by layer, the calls and copies cost as much as the sums.

Its parameters alternate weights and biases. They are nn.Linear's, or for several networks side by side
[networks, inputs, outputs] and [networks, 1, outputs].
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightrl.fast.kernels import kernels_for

Activations = Sequence[str | None]  # after each layer: "tanh", "relu" or None


def fused_stack(x: Tensor, activations: Activations, parameters: list[Tensor]) -> Tensor:
    """From [..., inputs] to [..., outputs], or to [networks, ..., outputs]."""
    if torch.is_grad_enabled():
        return _Stack.apply(x, activations, *parameters)
    return _forward(x, activations, parameters)[0]


@np.errstate(all="ignore")  # the loss's own check names what is not finite
def _forward(x: Tensor, activations: Activations, parameters: Sequence[Tensor]) -> tuple[Tensor, tuple[Any, ...]]:
    """The output, and what the backward pass needs."""
    *leading, inputs = x.shape
    kernels = kernels_for(x.numel() // inputs, parameters[::2])
    taken, rows = list(map(kernels.take, parameters)), kernels.take(x).reshape(-1, inputs)
    if networks := taken[0].shape[:-2]:
        rows = rows.expand(*networks, -1, -1)
    outputs = [rows]  # and then each layer's
    for weight, bias, activation in zip(taken[::2], taken[1::2], activations, strict=True):
        outputs.append(kernels.product(outputs[-1], weight.T if weight.ndim == 2 else weight, bias))
        if activation is not None:
            kernels.activate(outputs[-1], activation)
    return kernels.give(outputs[-1].reshape(*networks, *leading, -1)), (kernels, taken, outputs)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activations: Activations, *parameters: Tensor) -> Tensor:
        y, ctx.kept = _forward(x, activations, parameters)
        ctx.activations = activations
        ctx.save_for_backward(x, *parameters)
        return y if activations[-1] is None else y.clone()  # the caller may write to it

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = ctx.saved_tensors  # which also refuses any that has changed since
        if torch.is_grad_enabled():
            return _differentiable_backward(gradient, x, ctx.activations, parameters)
        (kernels, taken, outputs), (for_x, _, *wanted) = ctx.kept, ctx.needs_input_grad
        side_by_side, found = taken[0].ndim == 3, [None] * len(taken)
        grad = kernels.take(gradient if ctx.activations[-1] is None else gradient.clone()).reshape(outputs[-1].shape)
        for depth in reversed(range(len(ctx.activations))):
            weight, given = taken[2 * depth], outputs[depth]
            if (activation := ctx.activations[depth]) is not None:
                kernels.pass_back(grad, outputs[depth + 1], activation)
            if wanted[2 * depth]:
                factors = (given.mT, grad) if side_by_side else (grad.T, given)
                found[2 * depth] = kernels.give(kernels.product(*factors))
            if wanted[2 * depth + 1]:
                found[2 * depth + 1] = kernels.give(kernels.sum_rows(grad))
            if depth or for_x:
                grad = kernels.product(grad, weight.mT if side_by_side else weight)
        of_x = kernels.give((grad.sum(0) if side_by_side else grad).reshape(x.shape)) if for_x else None
        return of_x, None, *found


def _differentiable_backward(
    gradient: Tensor, x: Tensor, activations: Activations, parameters: list[Tensor]
) -> tuple[Tensor | None, ...]:
    """For a second derivative, as in a gradient penalty."""
    y = x.reshape(-1, x.shape[-1])
    for weight, bias, activation in zip(parameters[::2], parameters[1::2], activations, strict=True):
        y = y @ (weight.T if weight.ndim == 2 else weight) + bias
        y = y if activation is None else getattr(y, activation)()
    wanted = [each for each in (x, *parameters) if each.requires_grad]
    found = iter(torch.autograd.grad(y, wanted, gradient.reshape(y.shape), create_graph=True))
    of_x, *others = (next(found) if each.requires_grad else None for each in (x, *parameters))
    return of_x, None, *others
