"""Harlow with a GRU, which needs a second layer, and a lower rate and more entropy than the LSTM."""

from lightrl import Linear, Recipe

recipe = Recipe.load("harlow_a3c").override(
    {
        "algorithm.core": "gru",
        "algorithm.hidden": (64, 64),
        "algorithm.normalize_observations": False,
        "algorithm.lr": Linear(6e-3, 0, after=0.6),
        "algorithm.entropy_cost": 0.05,
        "engine.frames": 1_500_000,
    }
)
