"""DDQN on Breakout through the actor-sharer-learner, small enough for a CPU. Needs the envpool or atari extra."""

from lightrl import Convolutions, Engine, Linear, Recipe
from lightrl.algorithms import DDQN
from lightrl.exploration import VectorEpsilon

recipe = Recipe(
    algorithm=DDQN(
        encoder=Convolutions([(16, 8, 4), (32, 4, 2)], width=256),  # that of Mnih et al. (2013)
        hidden=(),
        frame_stack=4,
        dueling=True,
        huber=1.0,
        n_step=10,
        gamma=0.97,
        lr=Linear(4e-4, 1e-4, after=0.5),
        optimizer_eps=1.5e-5,
        max_grad_norm=10,
        batch_size=32,
        updates_per_frame=0.125,
        target_every=250,
        warmup_frames=10_000,
        buffer_size=100_000,
        rollout_steps=16,
        exploration=VectorEpsilon(Linear(1.0, 0.25, until=0.3)),
    ),
    env="atari:Breakout",
    engine=Engine(
        frames=300_000,
        num_envs=16,
        workers=1,
        asynchronous=True,
        evaluators=1,
        eval_episodes=4,
        eval_max_steps=2000,  # a greedy policy that never serves the ball would play for ever
    ),
)
