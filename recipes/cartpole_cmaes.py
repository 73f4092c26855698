"""CMA-ES on CartPole."""

from lightrl import Engine, Recipe
from lightrl.algorithms import CMAES

recipe = Recipe(algorithm=CMAES(population=16), env="CartPole-v1", engine=Engine(frames=100_000))
