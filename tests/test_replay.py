import numpy as np
import pytest
import torch
from helpers import Counting, collector_for, replay_buffer
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightrl import Env
from lightrl.algorithms import TD3
from lightrl.networks.trunk import PolicyInput
from lightrl.replay import SamplePlan
from lightrl.replay.sum_tree import SumTree


def filled(plan, capacity, rollouts, *, truncate=True, core=None, exponent=None):
    """A replay of three environments with episodes of 2, 5 and 9 steps, and everything that was ever added."""
    agent = TD3(hidden=(4,), core=core, core_size=3, burn_in=plan.burn_in)
    collector = collector_for(agent, Env(Counting, lengths=(2, 5, 9), truncate=truncate, continuous=True), 3, 4)
    agent.policy.warming_up.fill_(True)  # random actions, by which a test can tell the steps apart
    replay, added = replay_buffer(capacity, 3, plan, exponent), []
    for _ in range(rollouts):
        added.append(collector.rollout())
        added[-1]["next", "reward"] = torch.randn(3, 4)
        replay.add(added[-1])
    return replay, torch.cat(added, 1), agent


@given(st.integers(1, 4), st.integers(1, 5), st.integers(12, 60), st.integers(1, 8), st.booleans())
def test_samples_equal_a_naive_walk_over_everything_added(n_step, length, capacity, rollouts, truncate):
    replay, everything, _ = filled(SamplePlan(0.9, n_step, length), capacity, rollouts, truncate=truncate)
    actions, rewards = everything["action"][..., 0], everything["next", "reward"]
    done, total = everything["next", "done"], everything.shape[1]
    for sample in replay.sample(12).unbind(0):
        env, start = (actions == sample["action"][0, 0]).nonzero()[0].tolist()
        assert start >= total - capacity // 3
        end = next((t for t in range(start, total) if done[env, t]), total - 1)
        assert sample["weight"].tolist() == [float(start + i <= end) for i in range(length)]
        for i, t in enumerate(range(start, min(start + length, end + 1))):
            last = min(t + n_step - 1, end)
            ended = everything["next", "terminated"][env, last].item()
            assert sample["observation"][i] == everything["observation"][env, t]
            assert sample["next", "observation"][i] == everything["next", "observation"][env, last]
            assert sample["next", "discount"][i].item() == pytest.approx(0 if ended else 0.9 ** (last - t + 1))
            expected = sum(0.9 ** (u - t) * rewards[env, u].item() for u in range(t, last + 1))
            assert sample["next", "reward"][i].item() == pytest.approx(expected, abs=1e-5)


def test_a_time_limit_bootstraps_from_the_true_last_observation():
    replay, _, _ = filled(SamplePlan(0.9), 60, 3)
    sample = replay.gather(np.array([20 + 4]))  # the fifth step of the environment whose episodes have five
    assert (sample["observation"].item(), sample["next", "observation"].item()) == (4, 5)
    assert sample["next", "discount"].item() == pytest.approx(0.9)


@pytest.mark.parametrize("burn_in", [0, 3])
@pytest.mark.parametrize("core", ["lstm", "gru", "episodic"])
def test_replayed_sequences_give_the_features_that_the_actor_had(core, burn_in):
    replay, everything, agent = filled(SamplePlan(0.9, 2, 4, burn_in), 45, 6, core=core)
    acted = agent.policy.trunk.unroll(PolicyInput.of(everything), everything["state"][:, 0])
    after = everything["next"].reshape(-1, 1)
    reached = agent.policy.trunk(PolicyInput.of(after), after["state"][:, 0])[0].view_as(acted)
    slots = replay.storage.held_slots()
    sample = replay.gather(slots)
    features, next_features = agent.features(sample)
    for row, step in (sample["weight"] > 0).nonzero().tolist():
        env, start = slots[row] // 15, replay.storage.times(slots)[row]
        assert_close(features[row, step], acted[env, start + step])
        assert_close(next_features[row, step], reached[env, start + sample["next", "index"][row, step] - 1])


def test_burn_in_refreshes_a_stale_state():
    replay, _, agent = filled(SamplePlan(0.9, 1, 2, 4), 90, 4, core="lstm")
    slot = np.array([60 + 12])  # three steps into an episode
    fresh = agent.features(replay.gather(slot))[0]
    replay.storage.fields["state",][:] = 9.0
    assert_close(agent.features(replay.gather(slot))[0], fresh)


@given(st.lists(st.sampled_from([0.0, 1e-9, 0.5, 3.0]), min_size=1, max_size=40).filter(any))
def test_the_sum_tree_agrees_with_a_cumulative_sum(priorities):
    priorities, tree = np.array(priorities), SumTree(len(priorities))
    tree[np.arange(len(priorities))] = priorities
    used = np.flatnonzero(priorities)
    assert tree.find((priorities.cumsum() - priorities / 2)[used]).tolist() == used.tolist()
    assert priorities[tree.find(np.array([0.0, tree.total, tree.total * 1.01]))].all()


def test_prioritised_samples_follow_their_errors_and_carry_importance_weights():
    replay, _, _ = filled(SamplePlan(0.9), 12, 1, exponent=0.5)
    errors = torch.arange(1.0, 13.0) ** 2
    replay.prioritize(torch.arange(12), errors)
    sample = replay.sample(7800, importance_exponent=1.0)
    assert np.bincount(sample["slot"]) == pytest.approx(100 * np.arange(1, 13), abs=2)
    assert_close(sample["weight"][:, 0], 1 / (sample["slot"] + 1.0))


def test_uniform_samples_cover_unevenly_filled_environments_evenly():
    replay, everything, _ = filled(SamplePlan(0.9), 60, 1)
    replay.add(everything[2:])
    counts = np.bincount(replay.sample(16_000)["slot"], minlength=60)
    assert np.flatnonzero(counts).tolist() == replay.storage.held_slots().tolist()
    assert counts[counts > 0] == pytest.approx(1000, rel=0.15)
