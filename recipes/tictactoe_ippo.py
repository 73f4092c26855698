"""Self-play on tic-tac-toe, scored against random play. Needs the pettingzoo extra."""

from lightrl import Engine, Recipe
from lightrl.algorithms import IPPO

recipe = Recipe(
    algorithm=IPPO(hidden=(128, 128), activation="relu", entropy_cost=0.1, gamma=0.99),
    env="pettingzoo.classic.tictactoe_v3:env",
    engine=Engine(frames=200_000, eval_episodes=400),
)
