"""DDQN on Atari at the scale of XinJingHao/Actor-Sharer-Learner. Meant for a GPU; needs the envpool or atari extra."""

from lightrl import Engine, Env, Linear, Recipe
from lightrl.algorithms import DDQN
from lightrl.exploration import VectorEpsilon

FRAMES, WARMUP = 50_000_000, 150_000

recipe = Recipe(
    algorithm=DDQN(
        hidden=(),  # the default encoder ends in the 512-unit layer
        frame_stack=4,
        n_step=1,
        lr=Linear(6.25e-5, 6.25e-5 / 3, until=15_000_000 / FRAMES),
        optimizer_eps=1.5e-4,
        max_grad_norm=40,
        batch_size=32,
        updates_per_frame=8 / 32,
        target_every=2000,
        warmup_frames=WARMUP,
        buffer_size=1_000_000,
        rollout_steps=5,
        exploration=VectorEpsilon(Linear(1.0, 0.032, after=WARMUP / FRAMES, until=(WARMUP + 500_000) / FRAMES)),
    ),
    env=Env("atari:Alien", threads=4),
    engine=Engine(
        frames=FRAMES,
        num_envs=128,
        workers=1,
        asynchronous=True,
        publish_every=50,
        accelerator="auto",
        worker_devices=["auto"],
        evaluators=3,
        evaluator_devices=["auto"],
        eval_every=200_000,  # the original plays one game every 20,000
        eval_episodes=10,
    ),
)
