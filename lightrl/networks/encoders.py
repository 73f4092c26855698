"""The default encoder, chosen from the observation space: [N, ...] observations to [N, features]."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from lightrl.config import checks
from lightrl.config.configurable import Configurable
from lightrl.envs.padding import Padded
from lightrl.envs.spaces import Tree, named_leaves
from lightrl.errors import UsageError
from lightrl.networks.arrays import blank
from lightrl.networks.sets import GraphEncoder, SetEncoder


class SpaceEncoder(nn.Module):
    """Convolves images, makes indices one-hot, pools sets and graphs, flattens the rest, and joins them all."""

    def __init__(self, leaves: Mapping[str, Space], images: set[str], padded: Sequence[Padded] = ()) -> None:
        super().__init__()
        self.names = [name for name in leaves if not any(name in each.leaves for each in padded)]
        self.parts = nn.ModuleList(_encoder_for(leaves[name], name in images) for name in self.names)
        self.only_flattens = self.names == [""] and isinstance(self.parts[0], _Flatten)
        self.sets: nn.ModuleList | tuple[()] = ()
        if padded:
            context = self.count_features(leaves)
            self.sets = nn.ModuleList((GraphEncoder if each.links else SetEncoder)(each, context) for each in padded)

    def forward(self, observation: Tree) -> Tensor:
        leaves = named_leaves(observation)
        plain = self._plain(leaves)
        return torch.cat([plain, *(part(leaves, plain) for part in self.sets)], -1) if self.sets else plain

    def count_features(self, leaves: Mapping[str, Space]) -> int:
        """But for those of sets and graphs."""
        return self._plain({name: _blank(leaves[name]) for name in leaves}).shape[1]

    def _plain(self, leaves: dict[str, Tensor]) -> Tensor:
        features = [part(leaves[name]) for name, part in zip(self.names, self.parts, strict=True)]
        if not features:
            return next(iter(leaves.values())).flatten(1)[:, :0]
        return torch.cat(features, -1) if len(features) > 1 else features[0]


def _blank(space: Space) -> Tensor:
    return blank(space, 1).to(torch.int64 if isinstance(space, Discrete | MultiDiscrete) else torch.float32)


class _Flatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.reshape(x.shape[0], -1)


class _OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, choices: np.ndarray) -> None:
        super().__init__()
        self.size = int(choices.sum())
        self.register_buffer("offsets", torch.as_tensor(np.cumsum(choices) - choices), persistent=False)

    def forward(self, indices: Tensor) -> Tensor:
        zeros = torch.zeros(indices.shape[0], self.size, device=indices.device)
        return zeros.scatter(1, indices.reshape(indices.shape[0], -1) + self.offsets, 1.0)


class ConvolutionStack(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.arrange(x))

    @staticmethod
    def arrange(images: Tensor) -> Tensor:
        """The backward pass repays a copy with the channels last; a forward one alone does not."""
        return images.to(memory_format=torch.channels_last) if torch.is_grad_enabled() else images


class Convolutions(Configurable):
    """An `encoder` for one image: ReLU convolutions and a dense layer. The defaults are those of Mnih et al. (2015).

    Args:
        layers: the filters, kernel size and stride of each convolution.
        width: of the dense layer.
        padding: on each side, in every convolution.
    """

    def __init__(
        self,
        layers: Sequence[Sequence[int]] = ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
        width: int = 512,
        padding: int = 0,
    ) -> None:
        if not all(len(checks.several(layer)) == 3 for layer in checks.several(layers)):
            raise UsageError(f"layers must be (filters, kernel, stride) triples, as in [(32, 8, 4)], got {layers!r}.")
        self.layers = [[checks.whole("Each number in layers", n) for n in layer] for layer in checks.several(layers)]
        self.width, self.padding = checks.whole("width", width), checks.whole("padding", padding, 0)

    def __call__(self, space: Space) -> nn.Module:
        if len(space.shape or ()) != 3:
            raise UsageError(f"Convolutions needs one image, not {space}. The default encoder takes any observation.")
        network, (channels, *sides) = ConvolutionStack(), space.shape or ()
        for filters, kernel, stride in self.layers:
            network.extend([nn.Conv2d(channels, filters, kernel, stride, self.padding), nn.ReLU()])
            channels, sides = filters, [(side + 2 * self.padding - kernel) // stride + 1 for side in sides]
            if min(sides) < 1:
                raise UsageError(f"An image of {space.shape} is too small for these layers. Use fewer, or padding.")
        network.extend([nn.Flatten(), nn.Linear(channels * math.prod(sides), self.width), nn.ReLU()])
        for layer in network:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)
        return network


def _encoder_for(space: Space, is_image: bool) -> nn.Module:
    if isinstance(space, Discrete | MultiDiscrete):
        return _OneHot(np.ravel(space.n if isinstance(space, Discrete) else space.nvec))
    if not is_image:
        return _Flatten()
    too_small_for_the_default = min((space.shape or ())[1:]) < 36
    return (Convolutions(((16, 3, 1), (32, 3, 2)), 128, 1) if too_small_for_the_default else Convolutions())(space)
