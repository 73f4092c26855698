"""Faster ways to call stock networks, put in for the length of a run. Their classes, copies and weights stay plain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightrl.fast import allocator, kernels, switch
from lightrl.fast.fused import fused_stack
from lightrl.fast.switch import is_cpu_float, is_stock, is_watched, may_skip_modules
from lightrl.networks.encoders import ConvolutionStack
from lightrl.networks.layers import Layers
from lightrl.networks.values import EnsembleLayer, QEnsemble

_SLOT = "_compiled_call_impl"  # where torch looks for a module's compiled form, and which it leaves out of copies
_SIMPLE: dict[type, str] = {nn.Tanh: "tanh", nn.ReLU: "relu"}


@contextmanager
def with_fast_paths(root: nn.Module) -> Iterator[None]:
    """It does nothing with fast paths off, and leaves alone any module that is compiled or sped up already."""
    modules = []
    if switch.is_on():
        allocator.keep_freed_memory()
        modules = [each for each in root.modules() if type(each) in _SHORTCUTS and vars(each).get(_SLOT) is None]
    for module in modules:
        vars(module)[_SLOT] = partial(_call, module, type(module))
    try:
        yield
    finally:
        for module in modules:
            if isinstance(vars(module).get(_SLOT), partial):
                del vars(module)[_SLOT]


def _call(module: nn.Module, kind: type, *args: object, **kwargs: object) -> object:
    """A shortcut returns None where it does not apply."""
    if may_skip_modules() and is_stock(module, kind):
        result = _SHORTCUTS[kind](module, *args, **kwargs)
        if result is not None:
            return result
    return module._call_impl(*args, **kwargs)


def as_fused(layers: Layers) -> tuple[list[str | None], list[Tensor]] | None:
    """Its activations and parameters, if the layers are stock ones that nothing watches."""
    activations: list[str | None] = []
    parameters: list[Tensor] = []
    for layer in layers._modules.values():
        if layer is None or is_watched(layer):
            return None
        if type(layer) is nn.Linear and (pair := _weight_and_bias(layer)):
            activations.append(None)
            parameters += pair
        elif type(layer) in _SIMPLE and activations[-1:] == [None]:
            activations[-1] = _SIMPLE[type(layer)]
        else:
            return None
    return activations, parameters


def _weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor] | None:
    own: Any = layer._parameters  # faster than the attributes
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own and own["bias"] is not None else None


def _layers(layers: Layers, x: Tensor) -> Tensor | None:
    stack = as_fused(layers) if is_cpu_float(x) else None
    return fused_stack(x, *stack) if stack and stack[0] else None


def _critics(critics: QEnsemble, features: Tensor, action: Tensor, *, first: int | None = None) -> Tensor | None:
    layers, activation = list(critics.layers), critics.activation
    pairs = [_weight_and_bias(layer) if is_stock(layer, EnsembleLayer) else None for layer in layers]
    if not (all(pairs) and type(activation) in _SIMPLE and not is_watched(activation)):
        return None
    if not is_cpu_float(x := torch.cat([features, action], -1)):
        return None
    parameters = [each for pair in pairs for each in pair or ()]
    if first is not None and first < critics.count:
        parameters = [each[:first] for each in parameters]
    return fused_stack(x, [_SIMPLE[type(activation)]] * (len(layers) - 1) + [None], parameters).squeeze(-1)


def _convolutions(stack: ConvolutionStack, x: Tensor) -> Tensor | None:
    if any(type(layer) not in (nn.Conv2d, nn.ReLU, nn.Flatten, nn.Linear) or is_watched(layer) for layer in stack):
        return None
    x, is_new = stack.arrange(x), False
    for layer in stack:
        pair = _weight_and_bias(layer) if type(layer) is nn.Linear and is_cpu_float(x) else None
        if pair and kernels.prefers_onednn(x, pair[0].T):
            x = fused_stack(x, [None], list(pair))
        else:
            x = x.relu_() if is_new and type(layer) is nn.ReLU else layer.forward(x)
        is_new = type(layer) is nn.Conv2d
    return x


def _lstm(layer: nn.LSTM, *args: Any, **kwargs: object) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """A single step, for which the kernel of whole sequences takes long to start."""
    is_simple = layer.batch_first and layer.num_layers == 1 and not (layer.bidirectional or layer.proj_size or kwargs)
    if not (is_simple and len(args) == 2 and args[1] and type(args[0]) is Tensor and args[0].shape[1:-1] == (1,)):
        return None
    hidden, cell = torch.lstm_cell(args[0][:, 0], [part[0] for part in args[1]], *layer.all_weights[0])
    return hidden[:, None], (hidden[None], cell[None])


_SHORTCUTS: dict[type, Callable[..., object]] = {
    Layers: _layers,
    QEnsemble: _critics,
    ConvolutionStack: _convolutions,
    nn.LSTM: _lstm,
}
