import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import Counting

from lightrl import Env
from lightrl.cli import main
from lightrl.envs.checker import check


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr("lightrl.envs.checker.ENOUGH_STEPS", 400)
    monkeypatch.setattr("lightrl.envs.checker.MOST_STEPS", 1000)


class Faulty(Counting):
    def __init__(self, fault):
        super().__init__(lengths=(-1,) if fault == "endless" else (5,))
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        start = super().reset(seed=seed)
        return start[0] if self.fault == "old reset" else start

    def step(self, action):
        _, reward, *rest = super().step(action)
        if self.fault == "old step":
            return self.count, reward, False, {}
        faults = {"outside": [-1.0], "NaN": [np.nan], "shape": [1.0, 2.0], "seed": np.random.rand(1)}
        observation = np.array(faults.get(self.fault, [1.0]))
        return observation, 1 / 0 if self.fault == "raises" else np.inf if self.fault == "reward" else reward, *rest


class NoSeed(Counting):
    def reset(self):
        return super().reset()[0]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (Env(Faulty, fault="outside"), "outside its space"),
        (Env(Faulty, fault="NaN"), "observation is NaN"),
        (Env(Faulty, fault="shape"), "has shape (2,)"),
        (Env(Faulty, fault="reward"), "reward is NaN or infinite"),
        (Env(Faulty, fault="seed"), "ignores its seed"),
        (Env(Faulty, fault="endless"), "No episode ended"),
        (Env(Faulty, fault="raises"), "ZeroDivisionError"),
        (Env(Faulty, fault="old reset"), "old Gym API"),
        (Env(Faulty, fault="old step"), "old Gym API"),
        (Env(NoSeed), "old Gym API"),
    ],
    ids=str,
)
def test_each_fault_is_the_one_thing_reported(env, expected):
    (problem,) = check(env).problems.values()
    assert expected in problem


@pytest.mark.parametrize("name", ["Pendulum-v1", "Blackjack-v1", "Taxi-v4", "lightrl/Harlow1DRecurring-v0"])
def test_a_sound_environment_passes_with_its_speed_and_the_algorithms_that_fit(name, capsys):
    assert main(["check", "--env", name]) == 0
    output = capsys.readouterr().out
    assert "none found" in output and "steps/s" in output
    assert ("impala, ddpg, td3, sac" if name == "Pendulum-v1" else "pqn, lesson, sac, cmaes, cem, openaies\n") in output


def test_a_fault_sets_the_exit_status(capsys):
    assert main(["check", "--env", "test_check:Faulty", "--set", "env.fault=NaN"]) == 2
    assert "is NaN" in capsys.readouterr().out


class Tank(gym.Env):
    """Keep a leaking tank at 1, for 30 steps. The second feature is a clock that wraps, unless it is `timed`."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (2,)), gym.spaces.Discrete(2)

    drift = [0.0]  # one for all its copies

    def __init__(self, mistake="", timed=False, dtype="float32"):
        self.mistake, self.timed, self.level, self.time, self.seen = mistake, timed, 0.0, 0, np.zeros(2, dtype)

    def observe(self):
        self.seen = self.seen if self.mistake == "reuse" else self.seen.copy()
        if self.mistake != "constant observation":
            self.seen[:] = self.level, self.time % (99 if self.timed else 7)
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level *= self.mistake == "reset"
        self.time *= self.mistake == "clock"
        self.drift[0] = self.np_random.random() * (self.mistake == "shared")
        return self.observe(), {}

    def step(self, action):
        self.level = 0.5 * self.level + action * (self.mistake != "action") + self.np_random.normal(0, 0.1)
        self.level, self.time = self.level + self.drift[0], self.time + 1
        reward, is_late = -abs(self.level - 1) * (self.mistake != "constant reward"), self.time >= 30
        terminates = self.mistake == "time limit"
        return self.observe(), reward, is_late and terminates, is_late and not terminates, {}


@pytest.mark.parametrize(
    "mistake", ["reuse", "constant observation", "reset", "clock", "action", "constant reward", "time limit", "shared"]
)
def test_a_mistake_that_leaves_the_environment_valid_is_named(mistake):
    assert list(check(Env(Tank, mistake=mistake)).problems) == [mistake.replace("clock", "reset")]


def test_what_only_looks_like_a_mistake_is_no_problem():
    assert not check(Env(Tank, mistake="time limit", timed=True)).problems
    assert not check(Env("lightrl/Catch-v0")).notices  # whose clock is the height of a ball
    for env, words in ((Env(Tank, dtype="float64"), "Gymnasium's checker"), (Env("MountainCar-v0"), "reward was -1")):
        report = check(env)
        assert not report.problems and words in report.notices[0]


def test_json_has_the_problems_and_the_return_of_random_play(capsys):
    assert main(["check", "--env", "MountainCar-v0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"random_return": -200}.items()
    assert main(["check", "--env", "test_check:Tank", "--set", "env.mistake=action", "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["problems"][0].startswith("The action changes nothing")


def test_a_key_that_never_changes_within_an_episode_gets_a_note():
    class Stale(Counting):
        def __init__(self):
            super().__init__()
            self.observation_space = gym.spaces.Dict(level=self.observation_space, place=gym.spaces.MultiBinary(6))

        def observe(self):
            return {"level": self.level.copy(), "place": np.eye(6, dtype=np.int8)[int(self.count[0])]}

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.level = self.np_random.random(1, np.float32)
            return self.observe(), {}

        def step(self, action):
            _, _, *rest = super().step(action)
            return self.observe(), float(action), *rest

    report = check(Env(Stale))
    assert not report.problems and any("within an episode: level. " in each for each in report.notices)
