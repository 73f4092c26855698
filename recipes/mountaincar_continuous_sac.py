"""SAC on MountainCarContinuous-v0. Correlated noise finds the flag, where white noise learns to stand still."""

from lightrl import Engine, Recipe
from lightrl.algorithms import SAC
from lightrl.exploration import CorrelatedNoise

recipe = Recipe(
    algorithm=SAC(
        exploration=CorrelatedNoise(0.98),
        hidden=(64, 64),
        normalize_observations=True,
        gamma=0.999,
        n_step=8,
        lr=1e-3,
        temperature=0.2,
        tau=0.02,
        warmup_frames=5000,
        updates_per_frame=0.125,
        normalize_rewards=False,
    ),
    env="MountainCarContinuous-v0",
    engine=Engine(frames=20_000, num_envs=4),
)
