"""PPO on Acrobot-v1."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import PPO

recipe = Recipe(
    algorithm=PPO(lr=Linear(1e-3, 0, after=0.3), gae_lambda=0.94, epochs=4, entropy_cost=0),
    env="Acrobot-v1",
    engine=Engine(frames=1_000_000, num_envs=16),
)
