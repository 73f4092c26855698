"""OpenAI-ES on CartPole."""

from lightrl import Engine, Recipe
from lightrl.algorithms import OpenAIES

recipe = Recipe(algorithm=OpenAIES(), env="CartPole-v1", engine=Engine(frames=100_000))
