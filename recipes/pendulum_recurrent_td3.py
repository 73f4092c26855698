"""Recurrent TD3 on Pendulum with the velocity hidden."""

from lightrl import Engine, Recipe
from lightrl.algorithms import TD3

recipe = Recipe(
    algorithm=TD3(
        core="lstm",
        core_size=32,
        core_inputs=("action",),
        sequence_length=8,
        burn_in=2,
        lr=2e-3,
        gamma=0.98,
        tau=0.02,
        n_step=3,
        hidden=(64, 64),
        normalize_rewards=True,
        exploration_noise=0.2,
        updates_per_frame=0.25,
        normalize_observations=False,
    ),
    env="lightrl/PendulumNoVelocity-v0",
    engine=Engine(frames=20_000, num_envs=4),
)
