"""One class a method. Subclass one and override a small method to change it; docs/algorithms.md shows how."""

from lightrl.algorithms.a2c import A2C
from lightrl.algorithms.a3c import A3C
from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.capabilities import METHODS, Capabilities
from lightrl.algorithms.cem import CEM
from lightrl.algorithms.cmaes import CMAES
from lightrl.algorithms.ddpg import DDPG
from lightrl.algorithms.dqn import DDQN, DQN, DRQN
from lightrl.algorithms.evolution import Evolution
from lightrl.algorithms.impala import IMPALA
from lightrl.algorithms.lesson import LESSON
from lightrl.algorithms.off_policy import OffPolicy
from lightrl.algorithms.on_policy import OnPolicy
from lightrl.algorithms.openai_es import OpenAIES
from lightrl.algorithms.ppo import PPO
from lightrl.algorithms.q_actor_critic import QActorCritic
from lightrl.algorithms.q_learning import QLearning
from lightrl.algorithms.sac import SAC
from lightrl.algorithms.td3 import TD3
from lightrl.algorithms.vae import VAE, ConvVAE
from lightrl.algorithms.vae_encoder import VAEEncoder
from lightrl.algorithms.vpg import VPG
from lightrl.optim.loss import Loss

__all__ = [
    "A2C",
    "A3C",
    "CEM",
    "CMAES",
    "DDPG",
    "DDQN",
    "DQN",
    "DRQN",
    "IMPALA",
    "LESSON",
    "PPO",
    "SAC",
    "TD3",
    "VAE",
    "VPG",
    "Algorithm",
    "Capabilities",
    "ConvVAE",
    "Evolution",
    "Loss",
    "OffPolicy",
    "OnPolicy",
    "OpenAIES",
    "QActorCritic",
    "QLearning",
    "VAEEncoder",
]

METHODS |= {
    cls.__name__.lower(): cls
    for cls in (A2C, A3C, VPG, PPO, IMPALA, DQN, DDQN, DRQN, LESSON, DDPG, TD3, SAC, CMAES, CEM, OpenAIES, VAE, ConvVAE)
}
