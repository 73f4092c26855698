"""The settings of `Architecture` and `Optimization`, which type checkers then take for those of a method too."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from lightrl.config.fields import has_settings, setting
from lightrl.networks.layers import Activation

if TYPE_CHECKING:

    @has_settings
    class NetworkSettings:
        hidden: Sequence[int] = setting(...)
        activation: InitVar[Activation] = setting(...)
        core: str | Callable[..., nn.Module] | None = setting(...)
        core_size: InitVar[int] = setting(...)
        core_inputs: InitVar[Sequence[str]] = setting(...)
        encoder: InitVar[str | Callable[[Any], nn.Module] | None] = setting(...)
        normalize_observations: InitVar[bool] = setting(...)
        frame_stack: InitVar[int] = setting(...)
        time_aware: InitVar[bool] = setting(...)
        image_layout: InitVar[str] = setting(...)
        max_elements: InitVar[int] = setting(...)
        max_edges: InitVar[int] = setting(...)

    @has_settings
    class PartSettings(NetworkSettings):
        optimizer: InitVar[str | Callable[..., Optimizer]] = setting(...)
        betas: InitVar[Sequence[float]] = setting(...)
        optimizer_eps: InitVar[float] = setting(...)

else:
    NetworkSettings = PartSettings = object
