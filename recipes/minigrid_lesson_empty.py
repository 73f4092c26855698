"""LESSON on MiniGrid Empty-16x16, where random play never meets the goal. Needs the minigrid extra."""

from lightrl import Linear, Recipe

recipe = Recipe.load("minigrid_lesson").override(
    {
        "env.source": "MiniGrid-Empty-16x16-v0",
        "algorithm.lr": Linear(1e-3, 1e-4, after=0.5),  # not to 0, so that a late first reward is still learned from
        "algorithm.batch_size": 128,
        "algorithm.updates_per_frame": 1 / 32,
        "algorithm.rollout_steps": 4,
        "engine.frames": 200_000,
        "engine.num_envs": 32,
    }
)
