"""LESSON on MiniGrid Empty-8x8. Needs the minigrid extra."""

from lightrl import Engine, Env, Linear, Recipe
from lightrl.algorithms import LESSON

recipe = Recipe(
    algorithm=LESSON(
        lr=Linear(5e-4, 0, after=0.5),
        gamma=0.95,
        hidden=(73, 36, 64, 64),
        batch_size=128,
        updates_per_frame=0.1,
        warmup_frames=256,
        n_step=3,
        double=True,
        huber=1.0,
        normalize_observations=False,
        target_every=100,
        reward_scale=10,
    ),
    env=Env("MiniGrid-Empty-8x8-v0", max_episode_steps=100),
    engine=Engine(frames=40_000, num_envs=16, eval_episodes=5),
)
