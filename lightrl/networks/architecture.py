"""The settings that shape a policy's networks."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import Space
from torch import nn

from lightrl.config import checks
from lightrl.config.fields import check_settings, setting
from lightrl.envs.history import image_layout
from lightrl.envs.padding import Limits
from lightrl.envs.spaces import Spaces, is_under
from lightrl.errors import UsageError
from lightrl.networks.cores import GRU, LSTM, RGU, Core, CoreSizes, Episodic, Stacked, TorchCell
from lightrl.networks.layers import ACTIVATIONS, Activation
from lightrl.networks.mingru import MinGRU
from lightrl.networks.simba import SimBa
from lightrl.networks.transformer import Transformer

CORES: dict[str, Callable[[CoreSizes], Core]] = {
    "lstm": LSTM,
    "gru": GRU,
    "rgu": RGU,
    "stacked": Stacked,
    "episodic": Episodic,
    "transformer": Transformer,
    "mingru": MinGRU,
}
ENCODERS = {"simba": SimBa()}
_USUALLY_PRIVILEGED = ("critic", "privileged_state")


@dataclass(kw_only=True)
class Architecture:
    """The network settings of every method that acts, which it keeps as `architecture`.

    Args:
        hidden: widths of the hidden layers.
        activation: "relu", "tanh", "elu", "silu", or a module's class. "auto" is "relu" for continuous actions, and
            "tanh" for others.
        core: None for a feed-forward policy; "lstm", "gru", "rgu", "stacked", "episodic", "transformer" or "mingru"; a
            `Core`'s class or a function that makes one from a `CoreSizes`; or a class of torch's such as `nn.RNNCell`.
        core_size: the core's units.
        core_inputs: what a core reads of the previous step: "action", "reward", both or neither.
        encoder: called with the observation space to make a module from [N, ...] observations to [N, features].
            The default convolves images, makes indices one-hot and flattens the rest. "simba" or a `SimBa` adds a
            residual network to that.
        normalize_observations: standardise by running moments, which are saved with the policy. 8-bit images are
            only scaled to 0..1. The reward that a core reads is divided by the largest so far.
        frame_stack: how many of the latest observations the policy sees.
        time_aware: add the episode's step count to the observation.
        image_layout: "chw" or "hwc" for three-dimensional observations, "auto" to take the shorter end as the
            channels, or "flat" to convolve nothing.
        max_elements: the most that a Sequence observation may hold, and the most nodes of a Graph.
        max_edges: the most edges of a Graph.
    """

    hidden: Sequence[int] = setting((64, 64), checks.each, checks.whole)
    activation: Activation = setting("relu", checks.maker, "nothing", (*ACTIVATIONS, "auto"))
    core: str | Callable[..., nn.Module] | None = setting(None, checks.maker, "a CoreSizes", CORES)
    core_size: int = setting(64, checks.whole)
    core_inputs: Sequence[str] = setting(("action", "reward"), checks.each, checks.one_of, ("action", "reward"))
    encoder: str | Callable[[Space], nn.Module] | None = setting(None, checks.maker, "the observation space", ENCODERS)
    normalize_observations: bool = setting(True, checks.flag, fixed=True)
    frame_stack: int = setting(1, checks.whole, 1, checks.LONGEST_HISTORY)
    time_aware: bool = setting(False, checks.flag)
    image_layout: str = setting("auto", checks.one_of, ("auto", "chw", "hwc", "flat"))
    max_elements: int = setting(64, checks.whole)
    max_edges: int = setting(256, checks.whole)

    def __post_init__(self) -> None:
        check_settings(self)
        self.normalize_observations |= self.encoder == "simba" or isinstance(self.encoder, SimBa)
        self.normalize_observations &= not getattr(self.encoder, "takes_raw_observations", False)
        self.limits = Limits(self.max_elements, self.max_edges)

    def settle_activation(self, spaces: Spaces) -> None:
        if self.activation == "auto":
            self.activation = "relu" if spaces.actions.continuous else "tanh"

    def make_core(self, sizes: CoreSizes) -> Core:
        make: Any = CORES[self.core] if isinstance(self.core, str) else self.core
        if inspect.isclass(make) and issubclass(make, nn.RNNCellBase | nn.RNNBase):
            return TorchCell(make, sizes)
        checks.takes("core", make, "a CoreSizes")
        if not (isinstance(core := make(sizes), Core) and hasattr(core, "widths")):
            raise UsageError(
                f"core gave a {type(core).__name__}. It must give a lightrl.networks.Core whose constructor sets "
                "`widths`, those of the parts of its state."
            )
        return core

    def observation_size(self, spaces: Spaces) -> int:
        """The numbers in what the policy sees at one step."""
        return sum(math.prod(leaf.shape or ()) for leaf in spaces.observations.leaves.values()) * self.frame_stack

    def require_memory(self, spaces: Spaces, batch_frames: int = 0) -> None:
        """Refuses sizes that this machine could not hold, before anything of that size is made."""
        seen = self.observation_size(spaces)
        is_flat = self.encoder is None and not _has_three_dimensions(spaces)
        widths = (seen if is_flat else 1, *self.hidden, spaces.actions.size)
        weights = sum(a * b for a, b in pairwise(widths)) + (0 if self.core is None else 4 * self.core_size**2)
        remedy = "Lower hidden, core_size or frame_stack, or the size of the observation or of the action."
        checks.fits_in_memory("The network", 16 * weights + seen, remedy)  # with gradients and Adam's moments
        remedy = "Lower num_envs, rollout_steps or batch_size."
        leaves = spaces.observations.leaves.values()
        step = self.frame_stack * sum(math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
        checks.fits_in_memory(f"A batch of {batch_frames:,} frames", batch_frames * (2 * step + 40), remedy)

    def unused_settings(self, spaces: Spaces) -> dict[str, str]:
        idle = {} if self.core else dict.fromkeys(("core_size", "core_inputs"), "without a core")
        if not _has_three_dimensions(spaces):
            idle["image_layout"] = "without a three-dimensional observation"
        padded = [each for codec in (spaces.observations, spaces.privileged) if codec for each in codec.padded.values()]
        if not padded:
            idle["max_elements"] = "without a Sequence or a Graph in the observation"
        if not any(each.links for each in padded):
            idle["max_edges"] = "without a Graph in the observation"
        return idle

    def notices(self, spaces: Spaces, *, is_atari: bool) -> list[str]:
        """How it reads these observations, where the user might expect otherwise."""
        leaves = {name or "observation": leaf for name, leaf in spaces.observations.leaves.items()}
        layouts = {name: image_layout(leaf, self.image_layout) for name, leaf in leaves.items()}
        images = ", ".join(f"{name} {leaves[name].shape} as {way}" for name, way in layouts.items() if way)
        notices = [f"Reading {images}; image_layout changes that."] if images else []
        for name, leaf in spaces.observations.leaves.items():
            if len(leaf.shape or ()) > 3 and self.encoder is None:
                what = f"The observation {name}".strip()
                notices.append(
                    f"{what} {leaf.shape} has more than three dimensions, so it is flattened, not convolved. For "
                    "stacked pictures, use frame_stack in place of a wrapper."
                )
        if seen := [key for key in _USUALLY_PRIVILEGED if any(is_under(name, (key,)) for name in leaves)]:
            notices.append(
                f"The policy sees the observation's {seen[0]!r}. To keep it for critics, set privileged_keys."
            )
        if is_atari and self.frame_stack == 1 and not self.core:
            notices.append("One Atari frame shows no motion. The usual setting is frame_stack=4.")
        return notices


def _has_three_dimensions(spaces: Spaces) -> bool:
    return any(len(leaf.shape or ()) == 3 for leaf in spaces.observations.leaves.values())
