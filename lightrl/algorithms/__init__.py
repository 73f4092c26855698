"""One class a method. Subclass one and override a small method to change it; docs/algorithms.md shows how."""

from lightrl.algorithms.a2c import A2C
from lightrl.algorithms.a3c import A3C
from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.bc import BC
from lightrl.algorithms.c51 import C51
from lightrl.algorithms.capabilities import METHODS, Capabilities
from lightrl.algorithms.cem import CEM
from lightrl.algorithms.cmaes import CMAES
from lightrl.algorithms.crossq import CrossQ
from lightrl.algorithms.ddpg import DDPG
from lightrl.algorithms.dqn import DDQN, DQN, DRQN, QLearning
from lightrl.algorithms.evolution import Evolution
from lightrl.algorithms.impala import IMPALA
from lightrl.algorithms.ippo import IPPO, MAPPO
from lightrl.algorithms.iql import IQL
from lightrl.algorithms.lesson import LESSON
from lightrl.algorithms.multi_agent import MultiAgent
from lightrl.algorithms.off_policy import OffPolicy
from lightrl.algorithms.offline import Offline
from lightrl.algorithms.on_policy import OnPolicy
from lightrl.algorithms.openai_es import OpenAIES
from lightrl.algorithms.ppo import PPO
from lightrl.algorithms.pqn import PQN
from lightrl.algorithms.q_actor_critic import QActorCritic
from lightrl.algorithms.qrdqn import QRDQN
from lightrl.algorithms.rainbow import Rainbow
from lightrl.algorithms.sac import SAC
from lightrl.algorithms.td3 import TD3
from lightrl.algorithms.td3bc import TD3BC
from lightrl.algorithms.tqc import TQC
from lightrl.algorithms.vae import VAE, ConvVAE
from lightrl.algorithms.vae_encoder import VAEEncoder
from lightrl.algorithms.vpg import VPG
from lightrl.optim.loss import Loss

__all__ = [
    "A2C",
    "A3C",
    "BC",
    "C51",
    "CEM",
    "CMAES",
    "DDPG",
    "DDQN",
    "DQN",
    "DRQN",
    "IMPALA",
    "IPPO",
    "IQL",
    "LESSON",
    "MAPPO",
    "PPO",
    "PQN",
    "QRDQN",
    "SAC",
    "TD3",
    "TD3BC",
    "TQC",
    "VAE",
    "VPG",
    "Algorithm",
    "Capabilities",
    "ConvVAE",
    "CrossQ",
    "Evolution",
    "Loss",
    "MultiAgent",
    "OffPolicy",
    "Offline",
    "OnPolicy",
    "OpenAIES",
    "QActorCritic",
    "QLearning",
    "Rainbow",
    "VAEEncoder",
]

METHODS |= {
    cls.__name__.lower(): cls
    for family in (
        (A2C, A3C, VPG, PPO, IMPALA),
        (DQN, DDQN, DRQN, C51, QRDQN, Rainbow, PQN, LESSON),
        (DDPG, TD3, SAC, TQC, CrossQ),
        (IPPO, MAPPO, BC, IQL, TD3BC),
        (CMAES, CEM, OpenAIES, VAE, ConvVAE),
    )
    for cls in family
}
