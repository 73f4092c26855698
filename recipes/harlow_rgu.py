"""Harlow with the reciprocally gated cell, which needs a second layer, a longer horizon and more entropy."""

from lightrl import Recipe

recipe = Recipe.load("harlow_a3c").override(
    {
        "algorithm.core": "rgu",
        "algorithm.hidden": (64, 64),
        "algorithm.normalize_observations": False,
        "algorithm.gamma": 0.9,
        "algorithm.entropy_cost": 0.04,
        "engine.frames": 2_500_000,
        "engine.workers": 0,
        "engine.num_envs": 64,
    }
)
