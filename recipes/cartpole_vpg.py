"""VPG on CartPole-v1."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import VPG

recipe = Recipe(
    algorithm=VPG(lr=Linear(2e-3), critic_lr=1e-2),
    env="CartPole-v1",
    engine=Engine(frames=204_800, num_envs=8),
)
