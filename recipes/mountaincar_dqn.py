"""DQN on MountainCar-v0. Repeated random actions find the flag, where single ones seldom do."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import DQN
from lightrl.exploration import EpsilonZ

recipe = Recipe(
    algorithm=DQN(
        n_step=5,
        double=True,
        huber=None,
        updates_per_frame=0.125,
        exploration=EpsilonZ(Linear(1.0, 0.0, until=0.5), exponent=1.5),
    ),
    env="MountainCar-v0",
    engine=Engine(frames=100_000),
)
