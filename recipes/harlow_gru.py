"""Harlow with a GRU, which needs a lower rate and more entropy than the LSTM."""

from lightrl import Linear, Recipe

recipe = Recipe.load("harlow_a3c").override(
    {
        "algorithm.core": "gru",
        "algorithm.lr": Linear(6e-3, 0, after=0.6),
        "algorithm.entropy_cost": 0.05,
        "engine.frames": 1_500_000,
    }
)
