"""A baseline for minigrid_lesson: the same Q-learner with a bonus for novelty."""

from lightrl import Recipe
from lightrl.exploration import RND

plain = Recipe.load("minigrid_epsilon_greedy")

recipe = plain.override({"algorithm.exploration": RND(0.01, lr=1e-3, acting=plain.algorithm.exploration)})
