"""Strategies for a method's `exploration`, as in `DQN(exploration=EpsilonZ())` or `SAC(exploration=RND())`."""

from lightrl.exploration.strategies import (
    RND,
    CorrelatedNoise,
    EpsilonGreedy,
    EpsilonZ,
    Exploration,
    Turn,
    VectorEpsilon,
)

__all__ = ["RND", "CorrelatedNoise", "EpsilonGreedy", "EpsilonZ", "Exploration", "Turn", "VectorEpsilon"]
