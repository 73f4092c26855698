"""IMPALA on CartPole. Add replay with `--set algorithm.replay=elite`, or uniform, or attentive."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import IMPALA

recipe = Recipe(
    algorithm=IMPALA(
        lr=Linear(1e-3, 0), rollout_steps=16, batch_size=256, entropy_cost=0.003, normalize_observations=False
    ),
    env="CartPole-v1",
    engine=Engine(frames=300_000, workers=2, num_envs=32),
)
