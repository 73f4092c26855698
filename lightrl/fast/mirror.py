"""A policy's network in NumPy, on the same memory. For a few rows, torch spends most of its time on calls."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from lightrl.fast.fused import outputs_of
from lightrl.fast.kernels import OnArrays
from lightrl.networks.cores import LSTM
from lightrl.networks.encoders import SpaceEncoder
from lightrl.networks.layers import Layers, is_hooked
from lightrl.networks.normalizers import CLIP, EPSILON, ObservationScaler, RunningMoments
from lightrl.networks.trunk import PolicyInput, Trunk

Stage = Callable[[np.ndarray], np.ndarray]
Mirror = Callable[[PolicyInput, np.ndarray], tuple[np.ndarray, np.ndarray]]


class _OnlyInTorch(Exception):
    pass


def mirror_of(trunk: Trunk, head: nn.Module, rows: int) -> Mirror | None:
    """From [N, ...] arrays and the state, to the head's outputs and the next state. Good until the next update.

    None unless every part is a stock one, on the CPU and without hooks.
    """
    try:
        scaler, encoder = _stock(_stock(trunk, Trunk).scaler, ObservationScaler), _stock(trunk.encoder, SpaceEncoder)
        if not encoder.only_flattens or scaler.bytes:
            raise _OnlyInTorch
        scale, finish = _scaling(*scaler.moments), _stack(head)
        remember = None if trunk.core is None else _memory(trunk, rows)
    except _OnlyInTorch:
        return None

    def run(inputs: PolicyInput, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features = scale(inputs.observation.reshape(rows, -1))
        if remember is not None:
            features, state = remember(features, inputs, state)
        return finish(features), state

    return run


def _stock(module: Any, kind: type) -> Any:
    if is_hooked(module) or type(module) is not kind:
        raise _OnlyInTorch
    return module


def _view(tensor: Any) -> np.ndarray:
    if not tensor.is_cpu or tensor.element_size() != 4:
        raise _OnlyInTorch
    return tensor.numpy(force=True)


def _scaling(moments: RunningMoments | None = None) -> Stage:
    if moments is None:
        return lambda x: x
    mean, scale = _view(moments.mean).ravel(), (_view(moments.var).ravel() + EPSILON) ** -0.5
    return lambda x: np.minimum(np.maximum((x - mean) * scale, -CLIP), CLIP)


def _stack(layers: nn.Module) -> Stage:
    if not (stack := _stock(layers, Layers).as_fused()):
        raise _OnlyInTorch
    activations, arrays = stack[0], [_view(each) for each in stack[1]]
    return lambda x: outputs_of(x, activations, arrays, OnArrays)[-1]


def _memory(trunk: Trunk, rows: int) -> Callable[[np.ndarray, PolicyInput, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    core, body, skip = _stock(trunk.core, LSTM), _stack(trunk.body), trunk.skip_core
    from_input, from_hidden, *biases = map(_view, core.rnn.all_weights[0])
    weight, bias, units = np.concatenate([from_input.T, from_hidden.T]), np.add(*biases), from_hidden.shape[1]

    def run(encoded: np.ndarray, inputs: PolicyInput, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state = state * ~inputs.is_init[:, None]
        x = np.concatenate([body(encoded), inputs.feedback, state[:, :units]], 1)
        gates = OnArrays.product(x, weight, bias)
        admit, keep, _, emit = (0.5 * np.tanh(0.5 * gates) + 0.5).reshape(rows, 4, units).swapaxes(0, 1)  # sigmoid
        cell = keep * state[:, units:] + admit * np.tanh(gates[:, 2 * units : 3 * units])
        hidden = emit * np.tanh(cell)
        return np.concatenate([hidden, encoded], 1) if skip else hidden, np.concatenate([hidden, cell], 1)

    return run
