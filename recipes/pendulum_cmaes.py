"""CMA-ES on Pendulum."""

from lightrl import Engine, Recipe
from lightrl.algorithms import CMAES

recipe = Recipe(
    algorithm=CMAES(population=24, episodes=2, sigma=1.0, hidden=(8,)),
    env="Pendulum-v1",
    engine=Engine(frames=2_500_000),
)
