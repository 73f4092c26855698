"""MAPPO on mpe2's speaker and listener, who must agree on words. Needs the pettingzoo extra."""

from lightrl import Engine, Recipe
from lightrl.algorithms import MAPPO

recipe = Recipe(
    algorithm=MAPPO(),
    env="mpe2.simple_speaker_listener_v4:parallel_env",
    engine=Engine(frames=250_000, eval_episodes=100),
)
