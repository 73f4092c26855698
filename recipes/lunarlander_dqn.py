"""DQN on LunarLander-v3. Needs gymnasium[box2d]."""

from lightrl import Engine, Recipe
from lightrl.algorithms import DQN

recipe = Recipe(
    algorithm=DQN(double=True),
    env="LunarLander-v3",
    engine=Engine(frames=60_000),
)
