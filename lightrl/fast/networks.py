"""Faster ways to call stock networks, put in for the length of a run. Their classes, copies and weights stay plain."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightrl.fast import allocator, onednn, switch
from lightrl.fast.switch import is_cpu_float, is_stock, is_watched, may_skip_modules
from lightrl.networks.encoders import ConvolutionStack
from lightrl.networks.values import EnsembleLayer

_SLOT = "_compiled_call_impl"  # where torch looks for a module's compiled form, and which it leaves out of copies


@contextmanager
def with_fast_paths(root: nn.Module) -> Iterator[None]:
    """It does nothing with fast paths off, and leaves alone any module that is compiled or sped up already."""
    modules = []
    if switch.is_on():
        allocator.keep_freed_memory()
        kinds = _SHORTCUTS.keys() - (set() if onednn.MKL_IS_SLOW else {nn.Linear, EnsembleLayer})
        modules = [each for each in root.modules() if type(each) in kinds and vars(each).get(_SLOT) is None]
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


def _linear(layer: nn.Linear, x: Tensor) -> Tensor | None:
    if not (is_cpu_float(x) and x.ndim == 2 and layer.bias is not None and onednn.is_faster(x, layer.weight.T)):
        return None
    return onednn.product(x, layer.weight.T).add_(layer.bias)


def _ensemble_layer(layer: EnsembleLayer, x: Tensor) -> Tensor | None:
    if not (is_cpu_float(x) and onednn.is_faster(x, layer.weight)):
        return None
    return onednn.product(x, layer.weight[: len(x)]).add_(layer.bias[: len(x)])


def _convolutions(stack: ConvolutionStack, x: Tensor) -> Tensor | None:
    if any(type(layer) not in (nn.Conv2d, nn.ReLU, nn.Flatten, nn.Linear) or is_watched(layer) for layer in stack):
        return None
    x, is_new = stack.arrange(x), False
    for layer in stack:
        x = x.relu_() if is_new and type(layer) is nn.ReLU else layer(x)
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
    nn.Linear: _linear,
    EnsembleLayer: _ensemble_layer,
    ConvolutionStack: _convolutions,
    nn.LSTM: _lstm,
}
