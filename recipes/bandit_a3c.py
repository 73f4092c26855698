"""Meta-RL on two-armed bandits by A3C: it learns to explore, and beats Thompson sampling."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import A3C

recipe = Recipe(
    algorithm=A3C(
        core="lstm",
        core_size=48,
        hidden=(8,),
        rollout_steps=100,
        gamma=0.97,
        gae_lambda=0.3,
        value_lambda=0.8,
        value_cost=2.0,
        normalize_rewards=True,
        normalize_advantages=True,
        entropy_cost=Linear(0.02, 0.004),  # at 0 it stops exploring too soon
        lr=Linear(4e-3, 0, after=0.1),
        betas=(0.9, 0.99),
        max_grad_norm=1.0,
        normalize_observations=False,
    ),
    env="lightrl/Bandit-v0",
    engine=Engine(frames=18_000_000, workers=0, num_envs=64, eval_episodes=1000),
)
