"""A stock policy's exploring step in NumPy, on the same memory. For a few rows, torch spends most time on calls."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from lightrl.exploration.state import ExplorationState
from lightrl.exploration.strategies import Turn
from lightrl.fast import switch
from lightrl.fast.fused import outputs_of
from lightrl.fast.kernels import OnArrays
from lightrl.fast.networks import as_fused
from lightrl.networks.cores import LSTM
from lightrl.networks.distributions import FORBIDDEN
from lightrl.networks.encoders import SpaceEncoder
from lightrl.networks.layers import Layers
from lightrl.networks.normalizers import CLIP, EPSILON, ObservationScaler, RunningMoments
from lightrl.networks.trunk import PolicyInput, Trunk
from lightrl.policies.base import LOG_PROB, Policy, State
from lightrl.policies.heads import (
    LOG_STD_LIMITS,
    DeterministicPolicy,
    RecordingPolicy,
    SquashedPolicy,
    StochasticPolicy,
)
from lightrl.policies.q import QPolicy
from lightrl.runtime import noise

Stage = Callable[[np.ndarray], np.ndarray]
Choice = Callable[[np.ndarray, PolicyInput, Any], tuple[np.ndarray, dict[str, np.ndarray]]]  # from the head's outputs
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class _OnlyInTorch(Exception):
    pass


def numpy_policy_of(policy: Policy, state: State) -> "NumpyPolicy | None":
    """None unless every part is a stock one, on the CPU and unwatched. It is good until the next update."""
    is_known = (
        type(policy) in _CHOICES
        and not (getattr(policy, "recorded", ()) or policy.noise_correlation)
        and isinstance(policy.spaces.action, Box | Discrete)
    )
    if not (is_known and switch.may_skip_modules()) or switch.is_watched(policy) or vars(policy).keys() & _METHODS:
        return None
    try:
        return NumpyPolicy(policy, state)
    except _OnlyInTorch:
        return None


class NumpyPolicy:
    """Attributes:
    core: the core's state, as an array.
    """

    def __init__(self, policy: Any, state: State) -> None:
        trunk = _stock(policy.trunk, Trunk)
        scaler = _stock(trunk.scaler, ObservationScaler)
        encoder = _stock(trunk.encoder, SpaceEncoder)
        if not encoder.only_flattens or switch.is_watched(encoder.parts[0]) or scaler.bytes:
            raise _OnlyInTorch
        self._scale, self._head = _scaling(*scaler.moments), _stack(policy.head)
        self._remember = None if trunk.core is None else _memory(trunk)
        self._state, self.core = state, _view(state["core"]).copy()  # a view would keep all earlier ones alive
        self._exploration = ExplorationState.of(state["exploration"]) if type(policy) is QPolicy else None
        self._choose = _CHOICES[type(policy)](policy)

    def explore(self, inputs: PolicyInput) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The action and the extras, from [N, ...] arrays."""
        features = self._scale(inputs.observation.reshape(len(self.core), -1))
        if self._remember is not None:
            features, self.core = self._remember(features, inputs, self.core)
        return self._choose(self._head(features), inputs, self._exploration)

    def state(self) -> State:
        """The policy's state after these steps."""
        explored = {} if self._exploration is None else {"exploration": self._exploration.to_tree()}
        return self._state | {"core": torch.from_numpy(self.core)} | explored


def _by_values(policy: QPolicy) -> Choice:
    progress = policy.progress.item()

    def choose(q: np.ndarray, inputs: PolicyInput, exploration: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        q = q if inputs.mask is None else np.where(inputs.mask, q, -np.inf)
        return policy.explore(Turn(q, inputs.is_init, progress, exploration)), {}

    return choose


def _by_distribution(policy: StochasticPolicy) -> Choice:
    log_std = _view(policy.log_std) if policy.spaces.actions.continuous else None

    def choose(outputs: np.ndarray, inputs: PolicyInput, _: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        outputs = np.tanh(outputs) if policy.squash_mean and log_std is not None else outputs
        drawn = draw_categorical(outputs, inputs.mask) if log_std is None else draw_gaussian(outputs, log_std)
        return drawn[0], {LOG_PROB: drawn[1]}

    return choose


def _within_bounds(policy: Any) -> Choice:
    is_random, size = policy.warming_up.item(), policy.spaces.actions.size
    deviation = _view(policy.noise) if type(policy) is DeterministicPolicy else None

    def choose(outputs: np.ndarray, *_: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if is_random:
            return 2 * noise.generator().random((len(outputs), size), np.float32) - 1, {}
        draw = noise.generator().standard_normal((len(outputs), size), np.float32)
        if deviation is not None:
            return np.minimum(np.maximum(np.tanh(outputs) + deviation * draw, -1), 1), {}
        log_std = np.minimum(np.maximum(outputs[:, size:], LOG_STD_LIMITS[0]), LOG_STD_LIMITS[1])
        return np.tanh(outputs[:, :size] + np.exp(log_std) * draw), {}

    return choose


_CHOICES: dict[type, Callable[[Any], Choice]] = {
    QPolicy: _by_values,
    StochasticPolicy: _by_distribution,
    RecordingPolicy: _by_distribution,
    DeterministicPolicy: _within_bounds,
    SquashedPolicy: _within_bounds,
}
_METHODS = {
    "step",
    "choose",
    "distribution",
    "values",
    "best",
    "explore",
    "squash",
    "gaussian",
}  # which it stands in for


def draw_categorical(logits: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """`Categorical`'s sample and its log-probability, for [N, options] arrays."""
    logits = logits if mask is None else np.where(mask, logits, FORBIDDEN)
    action = (logits + noise.generator().gumbel(size=logits.shape)).argmax(1)
    return action, logits[np.arange(len(action)), action] - np.logaddexp.reduce(logits, 1)


def draw_gaussian(mean: np.ndarray, log_std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Gaussian`'s sample and its log-probability, for [N, size] arrays."""
    draw = noise.generator().standard_normal(mean.shape, np.float32)
    return mean + np.exp(log_std) * draw, (-0.5 * draw * draw - (log_std + _HALF_LOG_TWO_PI)).sum(1)


def _stock(module: Any, kind: type) -> Any:
    if not switch.is_stock(module, kind):
        raise _OnlyInTorch
    return module


def _view(tensor: Any) -> np.ndarray:
    if not tensor.is_cpu or tensor.element_size() != 4:
        raise _OnlyInTorch
    return tensor.numpy(force=True)


def _scaling(moments: RunningMoments | None = None) -> Stage:
    if moments is None:
        return lambda x: x
    _stock(moments, RunningMoments)
    mean, scale = _view(moments.mean).ravel(), (_view(moments.var).ravel() + EPSILON) ** -0.5
    return lambda x: np.minimum(np.maximum((x - mean) * scale, -CLIP), CLIP)


def _stack(layers: nn.Module) -> Stage:
    if not (stack := as_fused(_stock(layers, Layers))):
        raise _OnlyInTorch
    activations, arrays = stack[0], [_view(each) for each in stack[1]]
    return lambda x: outputs_of(x, activations, arrays, OnArrays)[-1]


def _memory(trunk: Trunk) -> Callable[[np.ndarray, PolicyInput, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    layer, body, skip = _stock(_stock(trunk.core, LSTM).rnn, nn.LSTM), _stack(trunk.body), trunk.skip_core
    from_input, from_hidden, *biases = map(_view, layer.all_weights[0])
    weight, bias, units = np.concatenate([from_input.T, from_hidden.T]), np.add(*biases), from_hidden.shape[1]
    reward_unit = 1.0 if trunk.scaler.largest_reward is None else trunk.scaler.largest_reward.unit.item()

    def run(encoded: np.ndarray, inputs: PolicyInput, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state = state * ~inputs.is_init[:, None]
        x = np.concatenate([body(encoded), inputs.feedback, state[:, :units]], 1)
        if reward_unit != 1:
            x[:, -units - 1] = np.arcsinh(np.sinh(x[:, -units - 1]) / reward_unit)
        gates = OnArrays.product(x, weight, bias)
        admit, keep, _, emit = (0.5 * np.tanh(0.5 * gates) + 0.5).reshape(-1, 4, units).swapaxes(0, 1)  # sigmoid
        cell = keep * state[:, units:] + admit * np.tanh(gates[:, 2 * units : 3 * units])
        hidden = emit * np.tanh(cell)
        return np.concatenate([hidden, encoded], 1) if skip else hidden, np.concatenate([hidden, cell], 1)

    return run
