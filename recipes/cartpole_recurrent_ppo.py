"""Recurrent PPO on CartPole with the velocities hidden."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import PPO

recipe = Recipe(
    algorithm=PPO(
        core="lstm",
        core_inputs=("action",),
        hidden=(64,),
        lr=Linear(2e-3),
        rollout_steps=32,
        sequence_length=16,
        epochs=4,
        batch_size=256,
        gamma=0.99,
        gae_lambda=0.95,
        entropy_cost=0,
    ),
    env="lightrl/CartPoleNoVelocity-v0",
    engine=Engine(frames=307_200, num_envs=32),
)
