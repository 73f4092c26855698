import numpy as np
import pytest
from helpers import Counting

from lightrl import Env
from lightrl.cli import main
from lightrl.envs.checker import check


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
