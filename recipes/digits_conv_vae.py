"""A convolutional VAE on the digits of `digits_vae`."""

from lightrl import Linear, Recipe
from lightrl.algorithms import ConvVAE

recipe = Recipe(algorithm=ConvVAE(lr=Linear(3e-3, 0, after=0.5), batch_size=64, epochs=25), env="digits")
