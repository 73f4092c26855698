"""One class a method. Subclass one and override a small method to change it; docs/algorithms.md shows how."""

from lightrl.algorithms.a2c import A2C
from lightrl.algorithms.a3c import A3C
from lightrl.algorithms.agent import Agent
from lightrl.algorithms.base import Algorithm, Loss
from lightrl.algorithms.ddpg import DDPG
from lightrl.algorithms.dqn import DDQN, DQN, DRQN
from lightrl.algorithms.impala import IMPALA
from lightrl.algorithms.lesson import LESSON
from lightrl.algorithms.off_policy import OffPolicy
from lightrl.algorithms.on_policy import OnPolicy
from lightrl.algorithms.ppo import PPO
from lightrl.algorithms.sac import SAC
from lightrl.algorithms.td3 import TD3
from lightrl.algorithms.vpg import VPG

__all__ = [
    "A2C",
    "A3C",
    "DDPG",
    "DDQN",
    "DQN",
    "DRQN",
    "IMPALA",
    "LESSON",
    "PPO",
    "SAC",
    "TD3",
    "VPG",
    "Algorithm",
    "Loss",
    "OffPolicy",
    "OnPolicy",
]

METHODS: dict[str, type[Agent]] = {
    cls.__name__.lower(): cls for cls in (A2C, A3C, VPG, PPO, IMPALA, DQN, DDQN, DRQN, LESSON, DDPG, TD3, SAC)
}
