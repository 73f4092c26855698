"""Harlow with recurring object pairs, where an episodic memory beats chance on the first trial."""

from lightrl import Recipe

recipe = Recipe.load("harlow_a3c").override(
    {
        "algorithm.core": "episodic",
        "algorithm.hidden": (64, 64),
        "algorithm.normalize_observations": False,
        "algorithm.entropy_cost": 0.01,
        "engine.frames": 2_500_000,
        "env.source": "lightrl/Harlow1DRecurring-v0",
    }
)
