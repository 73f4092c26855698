"""PQN on MinAtar's Breakout. --set env.source=MinAtar/Asterix-v0 plays another game. Needs minatar."""

from lightrl import Engine, Linear, Recipe
from lightrl.algorithms import PQN

recipe = Recipe(
    algorithm=PQN(
        lr=Linear(1e-3), q_lambda=0.65, epochs=2, batch_size=256, image_layout="flat", normalize_observations=False
    ),
    env="MinAtar/Breakout-v0",
    engine=Engine(frames=400_000, num_envs=32),
)
