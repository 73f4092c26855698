"""From what the agent perceives to features: scaling, the encoder, and the recurrent core if there is one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from lightrl.envs.history import FrameStack
from lightrl.envs.spaces import MASK_KEY, Spaces, Tree, map_leaves
from lightrl.errors import UsageError
from lightrl.networks.architecture import ENCODERS, Architecture
from lightrl.networks.arrays import blank
from lightrl.networks.cores import Core, CoreInput, CoreSizes
from lightrl.networks.encoders import SpaceEncoder
from lightrl.networks.layers import hidden_layers
from lightrl.networks.modes import eval_mode
from lightrl.networks.normalizers import ObservationScaler, RunningMax

CUE_KEY = "cue"


class PolicyInput(NamedTuple):
    """What a policy's networks read, as [B, T, ...] tensors. `PolicyInput.of(batch)` takes them from a batch."""

    observation: Tree
    is_init: Any = None  # for recurrent policies
    feedback: Any = None  # for recurrent policies: the previous action and reward, zero at an episode's start
    mask: Any = None  # for environments that mask actions

    @classmethod
    def of(cls, batch: Any) -> "PolicyInput":
        return cls(*(batch.get(key, None) for key in ("observation", "is_init", "feedback", MASK_KEY)))

    def map(self, function: Callable[..., object], *others: "PolicyInput") -> "PolicyInput":
        fields = zip(self, *others, strict=True)
        return PolicyInput(*(None if field[0] is None else map_leaves(function, *field) for field in fields))

    def between(self, start: int, end: int) -> "PolicyInput":
        return self.map(lambda leaf: leaf[:, start:end])


class Trunk(nn.Module):
    """From a policy's inputs to `size` features: scaling, the encoder, and the core if there is one.

    Args:
        spaces: what `build` is given.
        architecture: the method's own.
        before_core: widths of the layers between the encoder and the core. None is one of `core_size`.
        skip_core: whether the encoder's output joins the core's.
        privileged: read the keys that only critics see, in place of the policy's.
    """

    def __init__(
        self,
        spaces: Spaces,
        architecture: Architecture,
        before_core: Sequence[int] | None = None,
        *,
        skip_core: bool = True,
        privileged: bool = False,
    ) -> None:
        super().__init__()
        plan, codec = architecture, spaces.observations
        if privileged and spaces.privileged:
            plan, codec = replace(plan, core=None, encoder=None, frame_stack=1, time_aware=False), spaces.privileged
        self.history = FrameStack(codec.leaves, plan.frame_stack, plan.time_aware, plan.image_layout)
        leaves, images, padded = self.history.leaves, self.history.images, list(codec.padded.values())
        self.image_layout, self.selects = plan.image_layout, bool(spaces.privileged)
        self.scaler = ObservationScaler(leaves, images, plan.normalize_observations, padded)
        self.encoder = (
            SpaceEncoder(leaves, images, padded) if plan.encoder is None else _make_encoder(plan.encoder, leaves)
        )
        self.size = self._measure_encoder()
        self.state_size = self.feedback_size = 0
        self.core_inputs = plan.core_inputs
        self.core: Core | None = None
        if plan.core is not None:
            self.skip_core, before_core = skip_core, (plan.core_size,) if before_core is None else before_core
            self.body = hidden_layers(self.size, before_core, plan.activation)
            widths = {"action": spaces.actions.size, "reward": 1}
            self.feedback_size = sum(widths[name] for name in set(plan.core_inputs))
            if plan.normalize_observations and "reward" in plan.core_inputs:
                self.scaler.largest_reward = RunningMax()
            features = (self.size, *before_core)[-1]
            self.has_cue = CUE_KEY in leaves
            cue = int(np.prod(leaves[CUE_KEY].shape or ())) if self.has_cue else features
            sizes = CoreSizes(features, self.feedback_size, cue, plan.core_size)
            self.core = plan.make_core(sizes)
            self.state_size = sum(self.core.widths)
            self.size = _measure_core(self.core, sizes) + (self.size if skip_core else 0)

    def forward(self, inputs: PolicyInput, state: Tensor, needs_state: bool = True) -> tuple[Tensor, Tensor]:
        """[B, T, size] features, and the [B, state_size] state after the last step."""
        given = inputs.observation
        observation = self.scaler({name: given[name] for name in self.history.leaves} if self.selects else given)
        steps = (observation if isinstance(observation, Tensor) else next(iter(observation.values()))).shape[:2]
        encoded = self.encoder(map_leaves(lambda leaf: leaf.flatten(0, 1), observation))
        encoded = encoded.reshape(*steps, encoded.shape[-1])
        if self.core is None:
            return encoded, state
        cue = features = self.body(encoded)
        if self.has_cue:
            cue = inputs.observation[CUE_KEY].reshape(*features.shape[:2], -1).float()
        feedback = self.scaler.scale_feedback(inputs.feedback)
        outputs, state = self.core(CoreInput(features, feedback, inputs.is_init, cue, needs_state), state)
        return torch.cat([outputs, encoded], -1) if self.skip_core else outputs, state

    def unroll(self, inputs: PolicyInput, state: Tensor) -> Tensor:
        """The features alone, which is faster on long sequences."""
        return self(inputs, state, False)[0]

    @property
    def has_large_state(self) -> bool:
        return self.core is not None and self.core.has_large_state

    def join(self, features: Tensor, inputs: PolicyInput) -> Tensor:
        """A policy's [B, T, _] features, followed by its own. For a trunk of privileged keys."""
        return torch.cat([features, self.unroll(inputs, torch.empty(0))], -1)

    @torch.no_grad()
    def _measure_encoder(self) -> int:
        zeros = {name: blank(space, 2) for name, space in self.history.leaves.items()}
        with eval_mode(self.encoder):
            features = self.encoder(self.scaler(zeros.get("", zeros)))
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == 2):
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise UsageError(f"An encoder must return [N, features]; for 2 observations it returned {got}.")
        return features.shape[1]


@torch.no_grad()
def _measure_core(core: Core, sizes: CoreSizes) -> int:
    features, feedback, cue = (torch.zeros(2, 3, width) for width in sizes[:3])
    with eval_mode(core):
        outputs, state = core(
            CoreInput(features, feedback, torch.zeros(2, 3, dtype=torch.bool), cue), torch.zeros(2, sum(core.widths))
        )
    if outputs.ndim != 3 or outputs.shape[:2] != (2, 3) or state.shape != (2, sum(core.widths)):
        raise UsageError(
            f"For 2 rows of 3 steps, {type(core).__name__} gave outputs of {tuple(outputs.shape)} and a state of "
            f"{tuple(state.shape)}. They must be (2, 3, any) and, by its widths, (2, {sum(core.widths)})."
        )
    return outputs.shape[2]


def _make_encoder(make: str | Callable[[gym.Space], nn.Module], leaves: dict[str, gym.Space]) -> nn.Module:
    make = ENCODERS[make] if isinstance(make, str) else make
    encoder = make(leaves[""] if "" in leaves else gym.spaces.Dict(leaves))
    if not isinstance(encoder, nn.Module):
        raise UsageError(f"encoder(observation_space) must return a torch module, got a {type(encoder).__name__}.")
    return encoder


def checked(make: Callable[..., nn.Module], inputs: int, *outputs: int, width: int = 1) -> nn.Module:
    """The head or the critic that a method's `make_...` gives, once it has been seen to have the right shape."""
    name, wanted = make.__name__, (2, 3, *(outputs or (width,)))
    if not isinstance(module := make(inputs, *outputs), nn.Module):
        raise UsageError(f"{name} must return a torch module, got a {type(module).__name__}.")
    with torch.no_grad(), eval_mode(module):
        output = module(torch.zeros(2, 3, inputs))
    if not isinstance(output, Tensor) or output.shape != wanted:
        got = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UsageError(f"The module from {name} must map {(2, 3, inputs)} to {wanted}, and gave {got}.")
    return module
