"""DRQN on a memory task: a cue shown at the first step is asked for at the sixth. Chance is 0 and the best 1."""

from lightrl import Engine, Recipe
from lightrl.algorithms import DRQN

recipe = Recipe(
    algorithm=DRQN(core_size=32, hidden=(64,), sequence_length=8, batch_size=128, huber=None),
    env="lightrl.envs.probes:RememberCue",
    engine=Engine(frames=8000, num_envs=8, eval_episodes=200),
)
