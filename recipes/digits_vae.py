"""A VAE on 5,000 MNIST digits from the digits extra. `--env mnist` downloads them all; `--env PATH` reads your own."""

from lightrl import Linear, Recipe
from lightrl.algorithms import VAE

recipe = Recipe(algorithm=VAE(lr=Linear(2e-3, 0, after=0.5), batch_size=64, epochs=40), env="digits")
