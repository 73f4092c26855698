"""IPPO on mpe2's spread, where three agents cover three landmarks. Needs the pettingzoo extra."""

from lightrl import Engine, Recipe
from lightrl.algorithms import IPPO

recipe = Recipe(
    algorithm=IPPO(),
    env="mpe2.simple_spread_v4:parallel_env",
    engine=Engine(frames=100_000, eval_episodes=100),
)
