"""Encoders to a latent Gaussian and decoders from it, and a trained encoder in an agent's service."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightrl.errors import UsageError
from lightrl.networks.layers import mlp


def dense_encoder(shape: Sequence[int], hidden: Sequence[int], latent_size: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), mlp(math.prod(shape), hidden, 2 * latent_size, "relu", None))


def dense_decoder(shape: Sequence[int], hidden: Sequence[int], latent_size: int) -> nn.Module:
    return nn.Sequential(mlp(latent_size, hidden[::-1], math.prod(shape), "relu", None), nn.Unflatten(1, tuple(shape)))


def conv_encoder(shape: Sequence[int], channels: Sequence[int], hidden: Sequence[int], latent_size: int) -> nn.Module:
    """Each convolution halves the sides, rounding up."""
    layers = nn.Sequential()
    for before, after in zip((shape[0], *channels), channels, strict=False):
        layers.extend([nn.Conv2d(before, after, 3, 2, 1), nn.ReLU()])
    return layers.append(dense_encoder(_smallest(shape, channels), hidden, latent_size))


def conv_decoder(shape: Sequence[int], channels: Sequence[int], hidden: Sequence[int], latent_size: int) -> nn.Module:
    smallest = _smallest(shape, channels)
    layers = nn.Sequential(dense_decoder(smallest, hidden, latent_size))
    for before, after in zip(channels[::-1], (*channels[-2::-1], shape[0]), strict=True):
        layers.extend([nn.ReLU(), nn.ConvTranspose2d(before, after, 4, 2, 1)])
    surplus = [side * 2 ** len(channels) - wanted for side, wanted in zip(smallest[1:], shape[1:], strict=True)]
    return layers.append(nn.ZeroPad2d((0, -surplus[1], 0, -surplus[0])))  # a negative pad crops


def _smallest(shape: Sequence[int], channels: Sequence[int]) -> tuple[int, ...]:
    if len(shape) != 3:
        raise UsageError(f"ConvVAE needs pictures, but the examples are of shape {tuple(shape)}. Use VAE.")
    return channels[-1], *(math.ceil(side / 2 ** len(channels)) for side in shape[1:])


class FrozenCodes(nn.Module):
    """The mean code of each observation, or of each of its stacked frames. `trained` is false until it has weights."""

    trained: Tensor

    def __init__(self, encoder: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.encoder, self.shape = encoder.requires_grad_(False), tuple(shape)
        self.register_buffer("trained", torch.tensor(False))

    def take(self, encoder: nn.Module) -> None:
        self.encoder.load_state_dict(encoder.state_dict())
        self.trained.fill_(True)

    def forward(self, observation: Tensor) -> Tensor:
        mean, _ = self.encoder(observation.reshape(-1, *self.shape)).chunk(2, -1)
        return mean.reshape(len(observation), -1)
