"""A VAE encodes the pixels of Catch, and CMA-ES evolves a controller on its codes, as in Ha and Schmidhuber (2018)."""

from lightrl import Data, Engine, Recipe
from lightrl.algorithms import CMAES, VAE
from lightrl.experiments import TrainEncoder

GAME = "lightrl/Catch-v0"
vision = VAE(latent_size=16, hidden=(256,), beta=0.2, lr=3e-3, epochs=60)

recipe = Recipe(
    algorithm=CMAES(encoder=vision.as_encoder(), hidden=(16,), population=32, episodes=32),
    env=GAME,
    engine=Engine(frames=2_000_000, eval_episodes=200, callbacks=[TrainEncoder(Data(GAME, frames=4000))]),
)
