"""The default encoder, chosen from the observation space: [N, ...] observations to [N, features]."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from lightrl.envs.spaces import Tree, named_leaves


class SpaceEncoder(nn.Module):
    """Convolves images, makes indices one-hot, flattens the rest, and joins them all."""

    def __init__(self, leaves: Mapping[str, Space], images: set[str]) -> None:
        super().__init__()
        self.names = list(leaves)
        self.parts = nn.ModuleList(_encoder_for(space, name in images) for name, space in leaves.items())

    def forward(self, observation: Tree) -> Tensor:
        leaves = named_leaves(observation)
        features = [part(leaves[name]) for name, part in zip(self.names, self.parts, strict=True)]
        return torch.cat(features, -1) if len(features) > 1 else features[0]


class _Flatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.reshape(len(x), -1)


class _OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, choices: np.ndarray) -> None:
        super().__init__()
        self.size = int(choices.sum())
        self.register_buffer("offsets", torch.as_tensor(np.cumsum(choices) - choices), persistent=False)

    def forward(self, indices: Tensor) -> Tensor:
        zeros = torch.zeros(len(indices), self.size, device=indices.device)
        return zeros.scatter_(1, indices.reshape(len(indices), -1) + self.offsets, 1.0)


def _convolutions(channels: int, height: int, width: int) -> nn.Sequential:
    """The network of Mnih et al. (2015), or a lighter one for images too small for its strides."""
    large = min(height, width) >= 36
    layers = nn.Sequential()
    for filters, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)) if large else ((16, 3, 1), (32, 3, 2)):
        padding = 0 if large else 1
        layers.extend([nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU()])
        channels, height, width = filters, *((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
    layers.extend([nn.Flatten(), nn.Linear(channels * height * width, 512 if large else 128), nn.ReLU()])
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return layers


def _encoder_for(space: Space, is_image: bool) -> nn.Module:
    if isinstance(space, Discrete | MultiDiscrete):
        return _OneHot(np.ravel(space.n if isinstance(space, Discrete) else space.nvec))
    return _convolutions(*space.shape or ()) if is_image else _Flatten()
