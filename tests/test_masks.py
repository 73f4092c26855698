"""Masks from the method `action_masks()`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode
from helpers import StopAt, Witness, same_weights, small

from lightrl import Env, UsageError
from lightrl.algorithms import A2C, CEM, DQN
from lightrl.envs import simulators
from lightrl.experiments import record_episodes


class Turns(gym.Env):
    """At step t only the action t % 3 is allowed, and it pays 1."""

    observation_space, action_space = Box(0, 5, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def action_masks(self):
        assert self.time < 5, "It was asked after the end."
        return [each == self.time % 3 for each in range(3)]

    def step(self, action):
        reward, self.time = float(action == self.time % 3), self.time + 1
        return np.float32([self.time]), reward, self.time == 5, False, {}


class ManyTurns:
    single_observation_space, single_action_space = Turns.observation_space, Turns.action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, seed):
        self.time = torch.zeros(self.num_envs)
        return self.time[:, None], {}

    def action_masks(self):
        return self.time[:, None] % 3 == torch.arange(3)

    def step(self, action):
        reward, over = action == self.time % 3, self.time == 4
        self.time = (self.time + 1) * ~over
        return self.time[:, None], reward, over, {}


def vector(mode, kind=gym.vector.SyncVectorEnv, wrapper=lambda env: env):
    return lambda num_envs: wrapper(kind([Turns] * num_envs, autoreset_mode=mode))


SOURCES = {
    "single": Turns,
    "wrapped": Env(Turns).wrap(gym.wrappers.RecordEpisodeStatistics),
    **{mode.name: vector(mode) for mode in AutoresetMode},
    "vector wrapper": vector(AutoresetMode.NEXT_STEP, wrapper=gym.vector.VectorWrapper),
    "async": vector(AutoresetMode.NEXT_STEP, partial(gym.vector.AsyncVectorEnv, context="fork")),
    "simulator": ManyTurns,
}


@pytest.mark.parametrize("name", SOURCES)
def test_only_allowed_actions_are_taken_in_training_evaluation_and_recording(engine, name):
    trainer = engine(32, num_envs=2, eval_every=32, eval_episodes=2, eval_epsilon=0.5, callbacks=[witness := Witness()])
    summary = trainer.fit(algorithm := small(A2C), SOURCES[name])
    assert {each.total_reward for each in witness.episodes} == {5} and summary["evaluation"]["return_mean"] == 5
    recorded = record_episodes(algorithm, SOURCES[name], 2, greedy=False)
    assert recorded["action"].tolist() == recorded["action_mask"].argmax(-1).tolist() == [[0, 1, 2, 0, 1]] * 2
    simulators.close_all()


@pytest.mark.parametrize(("algorithm", "workers"), [(small(DQN), 1), (CEM(population=4), 0)])
def test_workers_and_populations_obey_it(engine, algorithm, workers):
    engine(80, workers=workers, callbacks=[witness := Witness()]).fit(algorithm, Turns)
    assert {each.total_reward for each in witness.episodes} == {5}


def test_it_holds_after_a_resume(engine):
    whole, stopped = (engine(64, num_envs=2) for _ in range(2))
    whole.fit(one := small(A2C), Turns)
    stopped.replace(callbacks=[StopAt(16)]).fit(small(A2C), Turns)
    assert stopped.fit(other := small(A2C), Turns, resume="auto")["train_return"] == 5 and same_weights(one, other)


def test_a_time_limit_has_the_mask_of_what_it_reached():
    envs = Env(Turns).wrap(gym.wrappers.TimeLimit, max_episode_steps=1).make(1)
    envs.reset(0)
    step = envs.step(np.array([0]))
    assert step.final_observation.mask.tolist() == [[False, True, False]] and step.observation.mask.tolist() == [
        [True, False, False]
    ]


def test_a_list_may_have_an_array_for_each_part_and_a_box_is_refused():
    class Parts(Turns):
        action_space = MultiDiscrete([2, 3])

        def action_masks(self):
            return [np.array([0, 1]), np.array([1, 0, 1])]

    assert Env(Parts).make(1).reset(0).mask.tolist() == [[False, True, True, False, True]]
    Parts.action_space = Box(-1, 1, (1,))
    with pytest.raises(UsageError, match="masks need discrete actions"):
        Env(Parts).make(1)


def test_a_policy_that_was_made_without_masks_still_plays(engine):
    trainer = engine(16, num_envs=2)
    trainer.fit(algorithm := small(A2C), type("Free", (Turns,), {"action_masks": None}))
    with pytest.warns(UserWarning, match=r"action_masks\(\) is unused"):
        assert trainer.evaluate(algorithm, Turns)["return_mean"] < 5


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_mask_that_reset_does_not_give_is_refused(engine, is_vector):
    class Late(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.int8([1, 0])}

    def make():
        return Late(gym.make("CartPole-v1"))

    with pytest.raises(UsageError, match="after a step but none after reset"):
        engine(64).fit(A2C(rollout_steps=4), (lambda: gym.vector.SyncVectorEnv([make] * 2)) if is_vector else make)
