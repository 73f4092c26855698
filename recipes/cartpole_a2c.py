"""A2C on CartPole-v1."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import A2C

recipe = Recipe(
    # With less entropy, a third of the seeds end on a policy that drifts off the track.
    algorithm=A2C(lr=Linear(2e-3), rollout_steps=16, normalize_rewards=True, entropy_cost=0.03),
    env="CartPole-v1",
    engine=Engine(frames=256_000, num_envs=32),
)
