"""What every method with a policy shares: the settings that shape it, and its evaluation."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import nn

from lightrl.algorithms.base import Algorithm
from lightrl.collect.evaluation import evaluate_policy
from lightrl.collect.source import Setup
from lightrl.config import checks
from lightrl.envs.factory import Env
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.networks.autoencoders import FrozenCodes
from lightrl.networks.cores import CORES
from lightrl.networks.layers import ACTIVATIONS
from lightrl.networks.trunk import Architecture
from lightrl.policies.base import Policy


class Acting(Algorithm):
    """Args:
    hidden: widths of the hidden layers.
    activation: "relu", "tanh", "elu" or "silu".
    core: None for a feed-forward policy, or "lstm", "gru", "rgu", "stacked" or "episodic".
    core_size: the core's units.
    core_inputs: what a core reads of the previous step: "action", "reward", both or neither.
    encoder: called with the observation space to make a module from [N, ...] observations to [N, features].
        The default convolves images, makes indices one-hot and flattens the rest.
    normalize_observations: standardise by running moments, which are saved with the policy. 8-bit images are
        only scaled to 0..1.
    frame_stack: how many of the latest observations the policy sees.
    time_aware: add the episode's step count to the observation.
    image_layout: "chw" or "hwc" for three-dimensional observations, "auto" to take the shorter end as the
        channels, or "flat" to convolve nothing.
    """

    policy: Policy

    def __init__(
        self,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: str = "relu",
        core: str | None = None,
        core_size: int = 64,
        core_inputs: Sequence[str] = ("action", "reward"),
        encoder: Callable[[Any], nn.Module] | None = None,
        normalize_observations: bool = False,
        frame_stack: int = 1,
        time_aware: bool = False,
        image_layout: str = "auto",
    ) -> None:
        super().__init__()
        if isinstance(encoder, nn.Module) or not (encoder is None or callable(encoder)):
            raise UsageError("encoder must be a class or a function that takes the observation space, not an instance.")
        self.hidden = tuple(checks.whole("Each width in hidden", width) for width in checks.several(hidden))
        self.core = None if core is None else checks.one_of("core", core, CORES)
        self.architecture = Architecture(
            hidden=self.hidden,
            activation=checks.one_of("activation", activation, ACTIVATIONS),
            core=self.core,
            core_size=checks.whole("core_size", core_size),
            core_inputs=tuple(
                checks.one_of("core_inputs", i, ("action", "reward")) for i in checks.several(core_inputs)
            ),
            encoder=encoder,
            normalize_observations=checks.flag("normalize_observations", normalize_observations)
            and not getattr(encoder, "takes_raw_observations", False),
            frame_stack=checks.whole("frame_stack", frame_stack, high=checks.LONGEST_HISTORY),
            time_aware=checks.flag("time_aware", time_aware),
            image_layout=checks.one_of("image_layout", image_layout, ("auto", "chw", "hwc", "flat")),
        )

    @classmethod
    def unsupported_reason(cls, spaces: Spaces) -> str | None:
        """Why this method cannot act in these spaces, if it cannot."""
        return None

    def ensure_built(self, spaces: Spaces) -> None:
        if reason := self.unsupported_reason(spaces):
            from lightrl.algorithms import METHODS

            fitting = ", ".join(name for name, method in METHODS.items() if not method.unsupported_reason(spaces))
            raise UsageError(f"{type(self).__name__} {reason} These fit the environment as it is: {fitting}.")
        plan, shapes = self.architecture, [leaf.shape or () for leaf in spaces.observations.leaves.values()]
        self._least_step_bytes = sum(map(math.prod, shapes)) * plan.frame_stack
        is_flat = plan.encoder is None and all(len(shape) != 3 for shape in shapes)
        widths = (self._least_step_bytes if is_flat else 1, *plan.hidden, spaces.actions.size)
        weights = sum(a * b for a, b in pairwise(widths)) + bool(plan.core) * 4 * plan.core_size**2
        needed = 16 * weights + self._least_step_bytes  # with their gradients and Adam's moments
        remedy = "Lower hidden, core_size or frame_stack, or the size of the observation or of the action."
        checks.fits_in_memory("The network", needed, remedy)
        super().ensure_built(spaces)

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings()
        if not self.core:
            idle |= dict.fromkeys(("core_size", "core_inputs", "sequence_length", "burn_in"), "without a core")
        if hasattr(self, "policy"):
            if not self.policy.spaces.actions.continuous:
                idle["initial_std"] = "on discrete actions"
            if all(len(leaf.shape or ()) != 3 for leaf in self.policy.spaces.observations.leaves.values()):
                idle["image_layout"] = "without a three-dimensional observation"
        return idle

    def begin_run(self, setup: Setup) -> list[str]:
        layouts = self.policy.trunk.history.layouts
        shapes = self.policy.spaces.observations.leaves
        images = ", ".join(f"{name or 'observation'} {shapes[name].shape} as {way}" for name, way in layouts.items())
        notices = [f"Reading {images}; image_layout changes that."] if images else []
        for name, leaf in shapes.items():
            if len(leaf.shape or ()) > 3 and self.architecture.encoder is None:
                notices.append(
                    f"The observation {name} {leaf.shape} has more than three dimensions, so it is flattened, not "
                    "convolved. For stacked pictures, use frame_stack in place of a wrapper.".replace("  ", " ")
                )
        if setup.env.is_atari and self.architecture.frame_stack == 1 and not self.core:
            notices.append("One Atari frame shows no motion. The usual setting is frame_stack=4.")
        return notices

    def on_train_start(self) -> None:
        if any(isinstance(each, FrozenCodes) and not each.trained for each in self.modules()):
            raise UsageError(
                "The encoder's VAE is untrained. Fit it or load it before as_encoder(), or add the callback "
                "lightrl.experiments.TrainEncoder."
            )

    def evaluate(self, env: Env, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> dict[str, Any]:
        return evaluate_policy(self.policy, env, episodes, seed, greedy=greedy, max_steps=max_steps)
