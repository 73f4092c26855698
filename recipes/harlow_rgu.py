"""Harlow with the reciprocally gated cell, which needs a longer horizon and more entropy than the LSTM."""

from lightrl import Recipe

recipe = Recipe.load("harlow_a3c").override(
    {
        "algorithm.core": "rgu",
        "algorithm.gamma": 0.9,
        "algorithm.entropy_cost": 0.02,
        "engine.workers": 0,
        "engine.num_envs": 64,
    }
)
