"""PPO on CartPole-v1."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import PPO

recipe = Recipe(
    algorithm=PPO(lr=Linear(5e-4)),
    env="CartPole-v1",
    engine=Engine(frames=61_440, num_envs=8),
)
