"""DQN on LunarLander-v3. Needs gymnasium[box2d]."""

from lightrl import Engine, Recipe
from lightrl.algorithms import DQN

recipe = Recipe(
    algorithm=DQN(double=True, gamma=0.995, n_step=8, exploration="epsilon_greedy", normalize_rewards=False),
    env="LunarLander-v3",
    engine=Engine(frames=100_000),
)
