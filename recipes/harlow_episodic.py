"""Harlow with recurring object pairs, where an episodic memory beats chance on the first trial."""

from lightrl import Recipe

recipe = Recipe.load("harlow_a3c").override(
    {"algorithm.core": "episodic", "env.source": "lightrl/Harlow1DRecurring-v0"}
)
