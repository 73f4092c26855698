"""Meta-RL on the Harlow task by A3C: right from the second trial on."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import A3C
from lightrl.experiments import TrialAccuracyPlot

recipe = Recipe(
    algorithm=A3C(
        core="lstm",
        core_size=64,
        hidden=(64,),
        normalize_observations=True,
        activation="relu",
        rollout_steps=20,
        gamma=0.8,
        gae_lambda=0.9,
        value_lambda=None,
        entropy_cost=0.03,  # with less, the policy can set hard before it has found the rule
        lr=Linear(1e-2, 0, after=0.5),  # a high rate carries it off the plateau at 75 %
        betas=(0.9, 0.99),
        max_grad_norm=1.0,
        normalize_rewards=False,
    ),
    env="lightrl/Harlow1D-v0",
    engine=Engine(frames=2_200_000, workers=2, num_envs=128, eval_episodes=1000, callbacks=[TrialAccuracyPlot()]),
)
