"""Reinforcement learning on Lightning and torchrl.

Names load on first use, so that importing the package (and `lightrl --help`) does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightrl.envs.registry import register_environments
from lightrl.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from lightrl.config.schedules import Linear, Polynomial
    from lightrl.data.data import Data
    from lightrl.data.dataset import Dataset
    from lightrl.engine import Callback, Engine
    from lightrl.envs.factory import Env
    from lightrl.envs.rl2 import RL2
    from lightrl.errors import RunError, UsageError
    from lightrl.loading import load_policy
    from lightrl.networks.encoders import Convolutions
    from lightrl.recipe import Recipe

__all__ = [
    "RL2",
    "Callback",
    "Convolutions",
    "Data",
    "Dataset",
    "Engine",
    "Env",
    "Linear",
    "Polynomial",
    "Recipe",
    "RunError",
    "UsageError",
    "load_policy",
]

_PACKAGES = ("algorithms", "experiments", "exploration", "functional", "networks", "optim", "policies", "replay")
_HOMES = {
    "Callback": "lightrl.engine",
    "Convolutions": "lightrl.networks.encoders",
    "Data": "lightrl.data.data",
    "Dataset": "lightrl.data.dataset",
    "Engine": "lightrl.engine",
    "Env": "lightrl.envs.factory",
    "Linear": "lightrl.config.schedules",
    "Polynomial": "lightrl.config.schedules",
    "RL2": "lightrl.envs.rl2",
    "Recipe": "lightrl.recipe",
    "RunError": "lightrl.errors",
    "UsageError": "lightrl.errors",
    "load_policy": "lightrl.loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _PACKAGES:
        return import_module(f"lightrl.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", *_PACKAGES]


register_environments()
