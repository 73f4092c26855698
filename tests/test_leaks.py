"""Objects that pile up are counted here. benchmarks/leaks.py measures the memory of whole runs."""

import gc

import pytest
import torch
from helpers import small, task_for

from lightrl import Callback
from lightrl.algorithms import A2C, DQN, LESSON, PPO, SAC


class Census(Callback):
    def __init__(self):
        self.tensors = []

    def on_metrics(self, run, row):
        gc.collect()
        self.tensors.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))


@pytest.mark.parametrize(
    ("method", "task", "settings"),
    [
        *((method, None, {}) for method in (A2C, DQN, LESSON, SAC)),
        (DQN, "lightrl/Catch-v0", {"exploration": "epsilon_z"}),
        (PPO, None, {"core": "lstm"}),
    ],
)
def test_a_run_holds_no_more_tensors_as_it_goes_on(engine, method, task, settings):
    census = Census()
    engine(600, num_envs=2, log_every=200, callbacks=[census]).fit(small(method, **settings), task or task_for(method))
    assert len(census.tensors) == 3 and census.tensors[2] <= census.tensors[1]
