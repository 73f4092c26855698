"""DDPG on Pendulum-v1."""

from lightrl import Engine, Recipe
from lightrl.algorithms import DDPG

recipe = Recipe(
    algorithm=DDPG(
        lr=2e-3,
        gamma=0.98,
        tau=0.02,
        n_step=3,
        hidden=(64, 64),
        batch_size=128,
        updates_per_frame=0.5,
        normalize_observations=False,
        normalize_rewards=False,
    ),
    env="Pendulum-v1",
    engine=Engine(frames=12_000, num_envs=4),
)
