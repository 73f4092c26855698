"""IMPALA with the elite replay of parralplex/elite_buffer_vtrace. Meant for a GPU; needs the envpool or atari extra."""

from lightrl import Convolutions, Engine, Linear, Polynomial, Recipe
from lightrl.algorithms import IMPALA
from lightrl.replay import EliteReplay

STEPS, TRAJECTORIES = 50, 10
FRAMES = 70_000 * STEPS * TRAJECTORIES // 2  # the 70,000 updates of its schedule; it stops after 60,000 of them

recipe = Recipe(
    algorithm=IMPALA(
        encoder=Convolutions([(64, 3, 3), (64, 3, 2), (128, 3, 2)], width=512),
        hidden=(),
        frame_stack=4,
        rollout_steps=STEPS,
        batch_size=STEPS * TRAJECTORIES,
        normalize_rewards=False,
        sum_losses=True,
        value_cost=0.25,  # the original's 0.5 is on half the squared error
        policy_cloning_cost=0.05,
        value_cloning_cost=0.005,
        optimizer="rmsprop",
        betas=(0.0, 0.99),
        optimizer_eps=0.01,
        max_grad_norm=40,
        lr=Polynomial(8e-4, 1e-5),
        replay=EliteReplay(share=0.5, buffer_size=10_000 * STEPS, oversampling=Linear(6, 3.5)),
        feature_size=512,
        compress=True,
    ),
    env="atari:Seaquest",
    engine=Engine(frames=FRAMES, workers=7, num_envs=35, accelerator="auto", evaluators=1, eval_episodes=10),
)
