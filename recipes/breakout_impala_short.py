"""IMPALA on Breakout with half of each batch replayed, small enough for a CPU. Needs the envpool or atari extra."""

from lightrl import Convolutions, Engine, Linear, Recipe
from lightrl.algorithms import IMPALA
from lightrl.replay import UniformReplay

recipe = Recipe(
    algorithm=IMPALA(
        encoder=Convolutions([(16, 8, 4), (32, 4, 2)], width=256),  # that of Mnih et al. (2013)
        hidden=(),
        frame_stack=4,
        gamma=0.97,
        normalize_rewards=False,
        lr=Linear(7e-4, 1e-4, after=0.5),
        optimizer_eps=1e-5,
        rollout_steps=10,
        batch_size=160,
        replay=UniformReplay(share=0.5, buffer_size=10_000),
        compress=True,
    ),
    env="atari:Breakout",
    engine=Engine(frames=400_000, workers=2, num_envs=32, eval_every=100_000, eval_episodes=4, eval_max_steps=2000),
)
