"""Harlow with the reciprocally gated cell, which stays at 75 % on A3C's workers but learns in one process."""

from lightrl import Recipe

recipe = Recipe.load("harlow_a3c").override({"algorithm.core": "rgu", "engine.workers": 0, "engine.num_envs": 64})
