"""Single environments with long episodes are put out of step."""

import pytest
import torch
from helpers import Counting, StopAt, Witness, collector_for, same_weights, small

from lightrl import Env
from lightrl.algorithms import A2C, PPO

LONG = Env(Counting, lengths=(600,))


def steps_of(flags):
    """For each row, the steps at which its flag is set, counted from 1."""
    return [(row.nonzero()[:, 0] + 1).tolist() for row in flags]


def test_the_second_episode_is_cut_as_a_time_limit_and_is_not_reported():
    collector, batches, episodes = collector_for(small(PPO), LONG, 3, 100, staggers=True), [], []
    for _ in range(16):
        batches.append(collector.rollout())
        episodes += collector.episodes
    batch = torch.cat(batches, 1)
    assert not batch["next", "terminated"].any()
    assert steps_of(batch["next", "truncated"]) == [[600, 1200], [600, 800, 1400], [600, 1000, 1600]]
    assert (
        batch["next", "observation"][1, 799] == 200 and batch["observation"][1, 800] == 0 and batch["is_init"][1, 800]
    )
    assert [(each.total_reward, each.length) for each in episodes] == [(600, 600)] * 6


@pytest.mark.parametrize(
    ("method", "env", "settings", "second_ends"),
    [
        (PPO, LONG, {}, [1200, 900]),
        (PPO, LONG, {"workers": 2}, [1200, 900]),
        (PPO, Env(Counting, lengths=(600,), stagger_episodes=False), {}, [1200, 1200]),
        (PPO, Env(Counting, lengths=(600,), truncate=False), {}, [1200, 1200]),
        (PPO, Env(Counting, lengths=(500,)), {}, [1000, 1000]),
        (A2C, LONG, {}, [1200, 1200]),
        (A2C, Env(Counting, lengths=(600,), stagger_episodes=True), {}, [1200, 900]),
    ],
)
def test_which_runs_are_staggered(engine, method, env, settings, second_ends):
    witness = Witness()
    engine(2400, num_envs=2, callbacks=[witness], **settings).fit(small(method, rollout_steps=200), env)
    done = torch.cat(witness.rollouts, 1)["next", "done"]
    assert [row[1] for row in steps_of(done)] == second_ends


def test_a_run_that_stops_before_its_cut_resumes_exactly(engine):
    whole, resumed = (small(PPO, rollout_steps=200) for _ in range(2))
    engine(2400, num_envs=2).fit(whole, LONG)
    stopped = engine(2400, num_envs=2, callbacks=[StopAt(1600)]).fit(small(PPO, rollout_steps=200), LONG)
    engine(2400, num_envs=2).fit(resumed, LONG, resume=stopped["folder"])
    assert same_weights(whole, resumed)
