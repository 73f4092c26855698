"""From what the agent perceives to features: scaling, the encoder, and the recurrent core if there is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from lightrl import _compat
from lightrl.envs.history import History
from lightrl.envs.spaces import MASK_KEY, Spaces, Tree, map_leaves
from lightrl.errors import UsageError
from lightrl.networks.cores import CORES, Core, CoreInput, Sizes
from lightrl.networks.encoders import SpaceEncoder
from lightrl.networks.layers import hidden_layers
from lightrl.networks.modes import eval_mode
from lightrl.networks.normalizers import ObservationScaler

__getattr__ = partial(_compat.old_name_in, __name__)
CUE_KEY = "cue"


class PolicyInput(NamedTuple):
    """A policy's input, as [B, T, ...] tensors."""

    observation: Tree
    is_init: Any = None  # for recurrent policies
    feedback: Any = None  # for recurrent policies: the previous action and reward, zero at an episode's start
    mask: Any = None  # for environments that mask actions

    @classmethod
    def of(cls, batch: Any) -> "PolicyInput":
        return cls(*(batch.get(key, None) for key in ("observation", "is_init", "feedback", MASK_KEY)))

    def map(self, function: Callable[..., Any], *others: "PolicyInput") -> "PolicyInput":
        fields = zip(self, *others, strict=True)
        return PolicyInput(*(None if field[0] is None else map_leaves(function, *field) for field in fields))


@dataclass(frozen=True)
class Architecture:
    """The network settings that every algorithm has; `Acting` documents them."""

    hidden: tuple[int, ...]
    activation: str
    core: str | None
    core_size: int
    core_inputs: tuple[str, ...]
    encoder: Callable[[Any], nn.Module] | None
    normalize_observations: bool
    frame_stack: int
    time_aware: bool
    image_layout: str


class Trunk(nn.Module):
    """Args:
    before_core: widths of the layers between the encoder and the core.
    skip_core: whether the encoder's output joins the core's.
    """

    def __init__(
        self, spaces: Spaces, architecture: Architecture, before_core: Sequence[int], *, skip_core: bool = False
    ) -> None:
        super().__init__()
        plan = architecture
        self.history = History(spaces.observations.leaves, plan.frame_stack, plan.time_aware, plan.image_layout)
        leaves, images = self.history.leaves, self.history.images
        self.scaler = ObservationScaler(leaves, images, plan.normalize_observations)
        self.encoder = SpaceEncoder(leaves, images) if plan.encoder is None else _make_encoder(plan.encoder, leaves)
        self.size = self._measure_encoder()
        self.state_size = 0
        self.core_inputs = plan.core_inputs
        self.core: Core | None = None
        if plan.core is not None:
            self.skip_core = skip_core
            self.body = hidden_layers(self.size, before_core, plan.activation)
            self.feedback_size = spaces.actions.size * ("action" in plan.core_inputs) + ("reward" in plan.core_inputs)
            features = (self.size, *before_core)[-1]
            self.has_cue = CUE_KEY in leaves
            cue = int(np.prod(leaves[CUE_KEY].shape or ())) if self.has_cue else features
            self.core = CORES[plan.core](Sizes(features, self.feedback_size, cue, plan.core_size))
            self.state_size = sum(self.core.widths)
            self.size = plan.core_size + skip_core * self.size

    def forward(self, inputs: PolicyInput, state: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, size] features, and the [B, state_size] state after the last step."""
        encoded = self._encode(inputs.observation)
        if self.core is None:
            return encoded, state
        outputs, state = self.core(self._core_input(encoded, inputs), state)
        return self._join(outputs, encoded), state

    def unroll(self, inputs: PolicyInput, state: Tensor) -> Tensor:
        """The features alone, which is faster on long sequences."""
        encoded = self._encode(inputs.observation)
        if self.core is None:
            return encoded
        return self._join(self.core.unroll(self._core_input(encoded, inputs), state), encoded)

    def _encode(self, observation: Tree) -> Tensor:
        observation = self.scaler(observation)
        if type(observation) is Tensor and type(self.encoder) is SpaceEncoder and self.encoder.only_flattens:
            return observation if observation.ndim == 3 else observation.reshape(*observation.shape[:2], -1)
        rows = len(observation if isinstance(observation, Tensor) else next(iter(observation.values())))
        features = self.encoder(map_leaves(lambda leaf: leaf.flatten(0, 1), observation))
        return features.reshape(rows, -1, features.shape[-1])

    def _core_input(self, encoded: Tensor, inputs: PolicyInput) -> CoreInput:
        cue = features = self.body(encoded)
        if self.has_cue:
            cue = inputs.observation[CUE_KEY].reshape(*features.shape[:2], -1).float()
        return CoreInput(features, inputs.feedback, inputs.is_init, cue)

    def _join(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        return torch.cat([outputs, encoded], -1) if self.skip_core else outputs

    @torch.no_grad()
    def _measure_encoder(self) -> int:
        leaves = self.history.leaves
        zeros = {name: torch.from_numpy(np.zeros((2, *(s.shape or ())), s.dtype)) for name, s in leaves.items()}
        with eval_mode(self.encoder):
            features = self.encoder(self.scaler(zeros.get("", zeros)))
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2):
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise UsageError(f"An encoder must return [N, features]; for 2 observations it returned {got}.")
        return features.shape[1]


def _make_encoder(make: Callable[[Any], nn.Module], leaves: dict[str, gym.Space]) -> nn.Module:
    encoder = make(leaves[""] if "" in leaves else gym.spaces.Dict(leaves))
    if not isinstance(encoder, nn.Module):
        raise UsageError(f"encoder(observation_space) must return a torch module, got a {type(encoder).__name__}.")
    return encoder
