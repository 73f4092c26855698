"""Meta-RL on two-armed bandits by A3C: it learns to explore, and beats Thompson sampling."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import A3C

recipe = Recipe(
    algorithm=A3C(
        core="lstm",
        core_size=48,
        hidden=(8,),
        rollout_steps=100,
        gamma=0.96,
        gae_lambda=0.5,
        value_lambda=0.7,
        value_cost=2.0,
        normalize_rewards=True,
        normalize_advantages=True,
        entropy_cost=Linear(0.05, 0),
        lr=Linear(3e-3, 0, after=0.2),
        betas=(0.9, 0.99),
        max_grad_norm=1.0,
    ),
    env="lightrl/Bandit-v0",
    engine=Engine(frames=14_000_000, workers=2, num_envs=96, eval_episodes=1000),
)
