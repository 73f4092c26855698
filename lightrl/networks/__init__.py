"""Plain torch modules that methods and policies are built from."""

from lightrl.networks.architecture import Architecture
from lightrl.networks.cores import GRU, LSTM, Core, CoreInput, CoreSizes
from lightrl.networks.distributions import Categorical, Gaussian
from lightrl.networks.layers import mlp
from lightrl.networks.mingru import MinGRU
from lightrl.networks.simba import SimBa
from lightrl.networks.transformer import Transformer
from lightrl.networks.trunk import PolicyInput, Trunk

__all__ = [
    "GRU",
    "LSTM",
    "Architecture",
    "Categorical",
    "Core",
    "CoreInput",
    "CoreSizes",
    "Gaussian",
    "MinGRU",
    "PolicyInput",
    "SimBa",
    "Transformer",
    "Trunk",
    "mlp",
]
