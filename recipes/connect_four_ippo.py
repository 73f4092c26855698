"""Self-play on connect four, scored against random play. Needs the pettingzoo extra."""

from lightrl import Engine, Recipe
from lightrl.algorithms import IPPO

recipe = Recipe(
    algorithm=IPPO(hidden=(128, 128), activation="relu", entropy_cost=0.05, gamma=0.9),
    env="pettingzoo.classic.connect_four_v3:env",
    engine=Engine(frames=200_000, eval_episodes=200),
)
