"""An autoencoder as an agent's `encoder`."""

import math
from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box

from lightrl.config.configurable import Configurable
from lightrl.config.serialization import Missing
from lightrl.errors import UsageError
from lightrl.networks.autoencoders import FrozenCodes


class VAEEncoder(Configurable):
    """Made by `VAE.as_encoder`. An agent's checkpoint has its settings and weights, and so needs no other run."""

    takes_raw_observations = True  # as the autoencoder was trained on them

    def __init__(self, vae: Any, shape: Sequence[int] | None = None) -> None:
        self.vae, self.shape = vae, None if shape is None else tuple(shape)

    def __repr__(self) -> str:
        return f"{Configurable.__repr__(self.vae)}.as_encoder()"

    def __call__(self, space: Space) -> FrozenCodes:
        if isinstance(self.vae, Missing):
            self.vae()
        seen = space.shape or ()
        shape = self.shape or (seen if len(seen) == 3 else (math.prod(seen),))
        if len(shape) == 3:  # a stack of frames has a multiple of the channels
            fits = len(seen) == 3 and seen[1:] == shape[1:] and seen[0] % shape[0] == 0
        else:
            fits = math.prod(seen) % shape[0] == 0
        if not (isinstance(space, Box) and fits):
            raise UsageError(
                f"The autoencoder knows examples of shape {shape}, not {space}. Train it on this environment."
            )
        codes = FrozenCodes(self.vae.make_encoder(shape), shape)
        if self.vae.spaces is not None:
            codes.take(self.vae.encoder)
        return codes
