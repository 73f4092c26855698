"""A baseline for minigrid_lesson: the same Q-learner, repeating its random actions."""

from lightrl import Linear, Recipe
from lightrl.exploration import EpsilonZ

recipe = Recipe.load("minigrid_epsilon_greedy").override(
    {"algorithm.exploration": EpsilonZ(Linear(1.0, 0.05, until=0.5))}
)
