"""PPO on HalfCheetah-v5. Needs the mujoco extra."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import PPO

recipe = Recipe(
    algorithm=PPO(
        lr=Linear(3e-4),
        rollout_steps=256,
        batch_size=128,
        gamma=0.98,
        gae_lambda=0.92,
        initial_std=0.4,
        entropy_cost=0,
        bounds_cost=0,
        center_values=False,
    ),
    env="HalfCheetah-v5",
    engine=Engine(frames=1_000_000, num_envs=8),
)
