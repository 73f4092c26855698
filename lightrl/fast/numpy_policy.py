"""A stock policy's exploring step in NumPy, on the same memory. For a few rows, torch spends most time on calls."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from lightrl.exploration.strategies import ExplorationState, Turn
from lightrl.fast import switch
from lightrl.networks.cores import LSTM
from lightrl.networks.distributions import FORBIDDEN, HALF_LOG_TWO_PI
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
Chosen = tuple[np.ndarray, dict[str, np.ndarray]]  # the actions and the extras
Choice = Callable[[np.ndarray, PolicyInput], Chosen]  # from the head's outputs
Module = TypeVar("Module", bound=nn.Module)
_LOWEST, _HIGHEST = np.array(-CLIP, np.float32), np.array(CLIP, np.float32)  # floats are slower
_ACTIVATIONS: dict[type, Stage] = {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, 0)}
_KNOWN = (QPolicy, StochasticPolicy, RecordingPolicy, DeterministicPolicy, SquashedPolicy)
_REPLACED_METHODS = {"step", "choose", "distribution", "values", "best", "explore", "squash", "gaussian"}


class _OnlyInTorch(Exception):
    pass


def numpy_policy_of(policy: Policy, state: State) -> "NumpyPolicy | None":
    """None unless every part is a stock one, on the CPU and unwatched. It is good until the next update."""
    is_known = type(policy) in _KNOWN and isinstance(policy.spaces.action, Box | Discrete)
    if not is_known or getattr(policy, "recorded", None) or policy.noise_correlation:
        return None
    if not switch.may_skip_modules() or switch.is_watched(policy) or vars(policy).keys() & _REPLACED_METHODS:
        return None
    try:
        return NumpyPolicy(policy, state)
    except _OnlyInTorch:
        return None


class NumpyPolicy:
    """Attributes:
    core: the core's state, as an array.
    """

    def __init__(self, policy: Policy, state: State) -> None:
        trunk = _stock(policy.trunk, Trunk)
        scaler = _stock(trunk.scaler, ObservationScaler)
        encoder = _stock(trunk.encoder, SpaceEncoder)
        if not encoder.only_flattens or switch.is_watched(encoder.parts[0]) or scaler.bytes:
            raise _OnlyInTorch
        self._scale, self._head = _scaling(*scaler.moments), _stack(policy.head)
        self._remember = None if trunk.core is None else _memory(trunk)
        self._state, self.core = state, _view(state["core"]).copy()  # a view would keep all earlier ones alive
        self._habits = None
        if isinstance(policy, QPolicy):
            self._habits = ExplorationState.as_arrays(state["exploration"])
            self._choose = _by_values(policy, self._habits)
        else:
            self._choose = _by_distribution(policy) if isinstance(policy, StochasticPolicy) else _within_bounds(policy)

    def explore(self, inputs: PolicyInput) -> Chosen:
        """From [N, ...] arrays."""
        features = self._scale(inputs.observation.reshape(len(self.core), -1))
        if self._remember is not None:
            features, self.core = self._remember(features, inputs, self.core)
        return self._choose(self._head(features), inputs)

    def state(self) -> State:
        """The policy's state after these steps."""
        explored = {} if self._habits is None else {"exploration": self._habits.to_tree()}
        return self._state | {"core": torch.from_numpy(self.core)} | explored


def _by_values(policy: QPolicy, habits: ExplorationState) -> Choice:
    progress, warming_up = policy.progress.item(), bool(policy.warming_up)

    def choose(q: np.ndarray, inputs: PolicyInput) -> Chosen:
        q = q if inputs.mask is None else np.where(inputs.mask, q, -np.inf)
        return np.asarray(policy.explore(Turn(q, inputs.is_init, progress, habits, warming_up))), {}

    return choose


def _by_distribution(policy: StochasticPolicy) -> Choice:
    log_std = _view(policy.log_std) if policy.spaces.actions.continuous else None

    def choose(outputs: np.ndarray, inputs: PolicyInput) -> Chosen:
        outputs = np.tanh(outputs) if policy.squash_mean and log_std is not None else outputs
        drawn = draw_categorical(outputs, inputs.mask) if log_std is None else draw_gaussian(outputs, log_std)
        return drawn[0], {LOG_PROB: drawn[1]}

    return choose


def _within_bounds(policy: Policy) -> Choice:
    warming_up, size = bool(policy.warming_up), policy.spaces.actions.size
    deviation = _view(policy.noise) if type(policy) is DeterministicPolicy else None

    def choose(outputs: np.ndarray, _: PolicyInput) -> Chosen:
        rng, shape = noise.generator(), (len(outputs), size)
        draw, uniform = rng.standard_normal(shape, np.float32), rng.random(shape, np.float32)
        if warming_up:
            return 2 * uniform - 1, {}
        if deviation is not None:
            return np.minimum(np.maximum(np.tanh(outputs) + deviation * draw, -1), 1), {}
        log_std = np.minimum(np.maximum(outputs[:, size:], LOG_STD_LIMITS[0]), LOG_STD_LIMITS[1])
        return np.tanh(outputs[:, :size] + np.exp(log_std) * draw), {}

    return choose


def draw_categorical(logits: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """`Categorical`'s sample and its log-probability, for [N, options] arrays."""
    logits = logits if mask is None else np.where(mask, logits, FORBIDDEN)
    action = (logits + noise.generator().gumbel(size=logits.shape)).argmax(1)
    return action, logits[np.arange(len(action)), action] - np.logaddexp.reduce(logits, 1)


def draw_gaussian(mean: np.ndarray, log_std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Gaussian`'s sample and its log-probability, for [N, size] arrays."""
    draw = noise.generator().standard_normal(mean.shape, np.float32)
    return mean + np.exp(log_std) * draw, (-0.5 * draw * draw - (log_std + HALF_LOG_TWO_PI)).sum(1)


def _stock(module: object, kind: type[Module]) -> Module:
    if not (isinstance(module, kind) and switch.is_stock(module, kind)):
        raise _OnlyInTorch
    return module


def _view(tensor: Tensor) -> np.ndarray:
    if not tensor.is_cpu or tensor.element_size() != 4:
        raise _OnlyInTorch
    return tensor.numpy(force=True)


def _scaling(moments: RunningMoments | None = None) -> Stage:
    if moments is None:
        return lambda x: x
    _stock(moments, RunningMoments)
    mean, scale = _view(moments.mean).ravel(), (_view(moments.var).ravel() + EPSILON) ** -0.5
    return lambda x: np.minimum(np.maximum((x - mean) * scale, _LOWEST), _HIGHEST)


def _stack(layers: nn.Module) -> Stage:
    stages = list(map(_layer, _stock(layers, Layers)))

    def run(x: np.ndarray) -> np.ndarray:
        for stage in stages:
            x = stage(x)
        return x

    return run


def _layer(layer: nn.Module) -> Stage:
    if type(layer) in _ACTIVATIONS and not switch.is_watched(layer):
        return _ACTIVATIONS[type(layer)]
    own = _stock(layer, nn.Linear)._parameters  # faster than the attributes
    if (weight := own.get("weight")) is None or (bias := own.get("bias")) is None:
        raise _OnlyInTorch
    factor, term = _view(weight).T, _view(bias)
    return lambda x: x.dot(factor) + term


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
        gates = x.dot(weight) + bias
        admit, keep, _, emit = (0.5 * np.tanh(0.5 * gates) + 0.5).reshape(-1, 4, units).swapaxes(0, 1)  # sigmoid
        cell = keep * state[:, units:] + admit * np.tanh(gates[:, 2 * units : 3 * units])
        hidden = emit * np.tanh(cell)
        return np.concatenate([hidden, encoded], 1) if skip else hidden, np.concatenate([hidden, cell], 1)

    return run
