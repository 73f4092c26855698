"""Single environments with long episodes are put out of step."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import StopAt, collector_for, same_weights, small

from lightrl import Callback, Env
from lightrl.algorithms import A2C, PPO


class Long(gym.Env):
    """It shows how far its episode has come, and pays 1 a step."""

    observation_space, action_space = gym.spaces.Box(0, 1000, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length=600, terminates=False):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == self.length
        return np.float32([self.steps]), 1.0, is_over and self.terminates, is_over and not self.terminates, {}


class Ends(Callback):
    """The steps at which each row's episodes end."""

    def __init__(self):
        self.flags = []

    def on_rollout(self, run, batch):
        self.flags.append(batch["next", "done"].clone())

    @property
    def steps(self):
        return [(row.nonzero()[:, 0] + 1).tolist() for row in torch.cat(self.flags, 1)]


def test_the_second_episode_is_cut_as_a_time_limit_and_is_not_reported():
    collector, batches, episodes = collector_for(small(PPO), Long, 3, 100, staggers=True), [], []
    for _ in range(16):
        batches.append(collector.rollout())
        episodes += collector.episodes
    batch = torch.cat(batches, 1)
    assert not batch["next", "terminated"].any()
    ends = [(row.nonzero()[:, 0] + 1).tolist() for row in batch["next", "truncated"]]
    assert ends == [[600, 1200], [600, 800, 1400], [600, 1000, 1600]]
    assert (
        batch["next", "observation"][1, 799] == 200 and batch["observation"][1, 800] == 0 and batch["is_init"][1, 800]
    )
    assert [(each.total_reward, each.length) for each in episodes] == [(600, 600)] * 6


@pytest.mark.parametrize(
    ("method", "env", "settings", "second_ends"),
    [
        (PPO, Env(Long), {}, [1200, 900]),
        (PPO, Env(Long), {"workers": 2}, [1200, 900]),
        (PPO, Env(Long, stagger_episodes=False), {}, [1200, 1200]),
        (PPO, Env(Long, terminates=True), {}, [1200, 1200]),
        (PPO, Env(Long, length=500), {}, [1000, 1000]),
        (A2C, Env(Long), {}, [1200, 1200]),
        (A2C, Env(Long, stagger_episodes=True), {}, [1200, 900]),
    ],
)
def test_which_runs_are_staggered(engine, method, env, settings, second_ends):
    ends = Ends()
    engine(2400, num_envs=2, callbacks=[ends], **settings).fit(small(method, rollout_steps=200), env)
    assert [row[1] for row in ends.steps] == second_ends


def test_a_run_that_stops_before_its_cut_resumes_exactly(engine):
    whole, resumed = (small(PPO, rollout_steps=200) for _ in range(2))
    engine(2400, num_envs=2).fit(whole, Long)
    stopped = engine(2400, num_envs=2, callbacks=[StopAt(1600)]).fit(small(PPO, rollout_steps=200), Long)
    engine(2400, num_envs=2).fit(resumed, Long, resume=stopped["folder"])
    assert same_weights(whole, resumed)
