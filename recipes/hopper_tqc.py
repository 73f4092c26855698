"""TQC on Hopper-v5. Needs the mujoco extra."""

from lightrl import Engine, Recipe
from lightrl.algorithms import TQC

recipe = Recipe(
    algorithm=TQC(
        lr=3e-4, dropped_quantiles=5, warmup_frames=5000, normalize_observations=False, normalize_rewards=False
    ),
    env="Hopper-v5",
    engine=Engine(frames=1_000_000),
)
