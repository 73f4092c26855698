"""TD3 on HalfCheetah-v5. Needs the mujoco extra."""

from lightrl import Engine, Recipe
from lightrl.algorithms import TD3

recipe = Recipe(
    algorithm=TD3(
        lr=1e-3,
        hidden=(256, 256),
        batch_size=256,
        warmup_frames=10_000,
        exploration_noise=0.1,
        normalize_observations=False,
        normalize_rewards=False,
    ),
    env="HalfCheetah-v5",
    engine=Engine(frames=1_000_000),
)
