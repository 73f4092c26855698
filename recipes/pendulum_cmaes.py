"""CMA-ES on Pendulum."""

from lightrl import Engine, Recipe
from lightrl.algorithms import CMAES

recipe = Recipe(
    # Long episodes and small steps both settle on spinning the pendulum. Evaluation plays all 200 steps.
    algorithm=CMAES(population=16, episodes=4, max_episode_steps=60, sigma=2.0, hidden=(8,)),
    env="Pendulum-v1",
    engine=Engine(frames=1_200_000),
)
