"""DQN on CartPole-v1."""

from lightrl import Engine, Recipe
from lightrl.algorithms import DQN

recipe = Recipe(
    algorithm=DQN(n_step=5, exploration="epsilon_greedy", huber=None, batch_size=64, updates_per_frame=0.125),
    env="CartPole-v1",
    engine=Engine(frames=60_000, num_envs=8),
)
