"""Meta-RL on the two-step task by A3C: a model-free method whose agent chooses as a model-based one would."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import A3C

recipe = Recipe(
    algorithm=A3C(
        core="lstm",
        core_size=48,
        hidden=(8,),
        rollout_steps=20,
        gamma=0.9,
        gae_lambda=0.3,
        value_lambda=0.8,
        value_cost=0.25,
        entropy_cost=Linear(0.03, 0.01),
        lr=Linear(5e-3, 0, after=0.4),
        betas=(0.9, 0.99),
        max_grad_norm=1.0,
        normalize_observations=False,
        normalize_rewards=False,
    ),
    env="lightrl/TwoStep-v0",
    engine=Engine(frames=1_500_000, workers=2, num_envs=128, eval_episodes=200),
)
