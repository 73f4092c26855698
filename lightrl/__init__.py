"""Reinforcement learning on Lightning and torchrl.

Names load on first use, so that importing the package (and `lightrl --help`) does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightrl.envs.registry import register_environments
from lightrl.runtime.version import __version__ as __version__

_PACKAGES = ("algorithms", "experiments", "exploration", "functional", "networks", "optim", "policies", "replay")
_HOMES = {
    "Callback": "lightrl.engine",
    "Convolutions": "lightrl.networks.encoders",
    "Data": "lightrl.data.data",
    "Dataset": "lightrl.data.dataset",
    "Engine": "lightrl.engine",
    "Env": "lightrl.envs.factory",
    "FunctionalEnv": "lightrl.envs.functional",
    "Linear": "lightrl.config.schedules",
    "Polynomial": "lightrl.config.schedules",
    "RL2": "lightrl.envs.rl2",
    "Recipe": "lightrl.recipe",
    "RunError": "lightrl.errors",
    "UsageError": "lightrl.errors",
    "load_policy": "lightrl.loading",
}

if TYPE_CHECKING:
    from lightrl.config.schedules import Linear as Linear
    from lightrl.config.schedules import Polynomial as Polynomial
    from lightrl.data.data import Data as Data
    from lightrl.data.dataset import Dataset as Dataset
    from lightrl.engine import Callback as Callback
    from lightrl.engine import Engine as Engine
    from lightrl.envs.factory import Env as Env
    from lightrl.envs.functional import FunctionalEnv as FunctionalEnv
    from lightrl.envs.rl2 import RL2 as RL2
    from lightrl.errors import RunError as RunError
    from lightrl.errors import UsageError as UsageError
    from lightrl.loading import load_policy as load_policy
    from lightrl.networks.encoders import Convolutions as Convolutions
    from lightrl.recipe import Recipe as Recipe
else:
    __all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _PACKAGES:
        return import_module(f"lightrl.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, "__version__", *_PACKAGES]


register_environments()
