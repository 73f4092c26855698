"""SAC on HalfCheetah-v5. Needs the mujoco extra."""

from lightrl import Engine, Recipe
from lightrl.algorithms import SAC

recipe = Recipe(
    algorithm=SAC(
        lr=3e-4,
        hidden=(256, 256),
        batch_size=256,
        n_step=1,
        tau=0.005,
        temperature=1.0,
        warmup_frames=10_000,
        normalize_observations=False,
        normalize_rewards=False,
    ),
    env="HalfCheetah-v5",
    engine=Engine(frames=1_000_000),
)
