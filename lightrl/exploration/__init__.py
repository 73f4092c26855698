"""How DQN, DDQN and DRQN depart from the greedy action: `DQN(exploration=EpsilonZ())`."""

from lightrl.exploration.strategies import RND, EpsilonGreedy, EpsilonZ, Exploration, Turn, VectorEpsilon

__all__ = ["RND", "EpsilonGreedy", "EpsilonZ", "Exploration", "Turn", "VectorEpsilon"]
