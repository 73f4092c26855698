"""LESSON on MiniGrid Empty-8x8. Needs the minigrid extra."""

from lightrl import Engine, Env, Linear, Recipe
from lightrl.algorithms import LESSON

recipe = Recipe(
    algorithm=LESSON(
        lr=Linear(1e-3, 0, after=0.5),
        gamma=0.95,
        hidden=(64, 64),
        batch_size=64,
        updates_per_frame=0.1,
        warmup_frames=256,
        n_step=3,
        double=True,
        dueling=True,
        prioritized=True,  # or the few early rewards are seldom drawn
        novelty_lr=1e-3,  # a slower predictor leaves a place new for too long
        target_every=25,
        reward_scale=10,
        normalize_rewards=False,
    ),
    # Without the direction two corners look alike, and a greedy policy can turn to and fro for ever.
    env=Env("MiniGrid-Empty-8x8-v0", max_episode_steps=100, direction=True),
    engine=Engine(frames=30_000, num_envs=16, eval_episodes=5),
)
