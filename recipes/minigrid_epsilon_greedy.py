"""A baseline for minigrid_lesson: the same Q-learner with epsilon-greedy exploration."""

from lightrl import Linear, Recipe
from lightrl.algorithms import DQN
from lightrl.exploration import EpsilonGreedy

lesson = Recipe.load("minigrid_lesson")
shared = {name: value for name, value in lesson.algorithm.settings.items() if name in DQN().settings}

recipe = Recipe(DQN(**shared, exploration=EpsilonGreedy(Linear(1.0, 0.05, until=0.5))), lesson.env, lesson.engine)
