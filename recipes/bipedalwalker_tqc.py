"""TQC on BipedalWalker-v3. Needs gymnasium[box2d]."""

from lightrl import Engine, Recipe
from lightrl.algorithms import TQC
from lightrl.exploration import CorrelatedNoise

recipe = Recipe(
    algorithm=TQC(
        lr=7.3e-4,
        gamma=0.98,
        tau=0.02,
        buffer_size=300_000,
        warmup_frames=10_000,
        exploration=CorrelatedNoise(0.5),
        normalize_observations=False,
        normalize_rewards=False,
    ),
    env="BipedalWalker-v3",
    engine=Engine(frames=500_000),
)
