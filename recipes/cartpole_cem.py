"""The cross-entropy method on CartPole."""

from lightrl import Engine, Recipe
from lightrl.algorithms import CEM

recipe = Recipe(algorithm=CEM(), env="CartPole-v1", engine=Engine(frames=100_000))
