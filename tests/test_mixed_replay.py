"""IMPALA's queue and trajectory buffers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import Counting, Strict, collector_for, small
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightrl import Env, Linear, Recipe, UsageError, load_policy
from lightrl.algorithms import IMPALA
from lightrl.envs import probes
from lightrl.functional.distances import DISTANCES, feature_distance
from lightrl.replay import AttentiveReplay, EliteReplay, UniformReplay
from lightrl.replay.trajectories.mixture import Mixture
from lightrl.replay.trajectories.records import Codec
from lightrl.replay.trajectories.sampling import Stored, pick
from lightrl.runtime.clock import Clock

RULES = [
    UniformReplay(),
    AttentiveReplay(distance="cosine"),
    UniformReplay(elite_insertion=3, distance="kl", buffer_size=400),
    *(EliteReplay(strategy=strategy) for strategy in (1, 2, 3, 4)),
]


@pytest.mark.parametrize(("strategy", "slots"), [(1, [1, 4]), (2, [1, 6]), (3, [0, 2]), (4, [3, 0])])
def test_the_four_strategies(strategy, slots):
    distance, uses = np.array([0.5, 0.1, 0.7, 0.3, 0.2, 0.6, 0.4]), np.array([1, 3, 1, 2, 3, 2, 2])
    assert pick(distance, uses, 2, strategy).tolist() == slots


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 4))
def test_tiny_and_all_equal_buffers_always_give_the_count_and_repeat_only_when_they_must(held, count, strategy):
    picked = pick(np.zeros(held), np.ones(held), count, strategy)
    assert len(picked) == count and len(set(picked)) == min(held, count)


def test_distances():
    f, g = torch.tensor([[[1.0, 0.0]]]), torch.tensor([[[0.0, 1.0]]])
    found = [feature_distance(g, f, "norm", p=1).item(), *(feature_distance(g, f, kind).item() for kind in DISTANCES)]
    assert found == pytest.approx([2, 1.414214, 1, 0.462117], abs=1e-5)
    assert not any(feature_distance(same, same, kind).item() for kind in DISTANCES for same in (f, 0 * f))


def stored(recorded, present, progress=0.0, scored=None):
    """Trajectories of one step, with a feature of one number each."""

    def read(slots):
        if scored is not None:
            scored.append(list(slots))
        return {"features": torch.tensor(recorded)[list(slots), None, None], "slots": list(slots)}

    def features(batch):
        return torch.tensor(present)[batch["slots"], None, None]

    return Stored(np.ones(len(recorded), int), 1, np.random.default_rng(0), progress, read, features)


def test_elite_goes_by_drift_attentive_by_likeness_to_the_newest_and_insertion_evicts_the_most_drifted():
    buffer = stored(recorded=[0.0, 9.0, 5.0, 20.0], present=[0.1, 7.0, 6.5, 30.0])
    assert EliteReplay(strategy=1).choose(buffer, 2).tolist() == [0, 2]
    assert AttentiveReplay(strategy=1).choose(buffer, 2).tolist() == [1, 2]
    assert (UniformReplay(elite_insertion=20).evict(buffer), UniformReplay().evict(buffer)) == (3, 2)


@pytest.mark.parametrize(("draw", "candidates"), [(1, [29]), (70_000, [17]), (140_000, [])])
def test_oversampling_fades_and_candidates_are_distinct(draw, candidates):
    scored = []
    slots = EliteReplay(oversampling=Linear(6, 1)).choose(stored([0.0] * 40, [0.0] * 40, draw / 140_000, scored), 5)
    assert len(slots) == 5 and [len(set(each)) for each in scored] == candidates


def pictures():
    space = Dict(picture=Box(0, 255, (8, 8), np.uint8), place=Discrete(4), size=Box(-1, 1, ()))
    return Strict(space, Discrete(3))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "env", [pictures, "CartPole-v1", lambda num_envs: gym.vector.SyncVectorEnv([Counting] * num_envs)]
)
def test_records_give_back_exactly_what_was_played(env, compress):
    rollout = collector_for(small(IMPALA, core="lstm", frame_stack=2), env, 3, 25).rollout()
    codec = Codec.of(rollout, compress)
    unpacked = codec.unpack(codec.pack(rollout)[::-1])
    assert_close(unpacked.to_dict(), rollout.exclude("collector")[[2, 1, 0]].to_dict(), atol=0, rtol=0)


def test_batches_have_their_shares_and_each_fresh_trajectory_is_used_once_in_order():
    buffers = [UniformReplay(share=0.2, buffer_size=20), UniformReplay(share=0.1, buffer_size=1)]
    mixture = Mixture(buffers, trajectories=10, steps=2, warmup_frames=None, compress=False, seed=0, clock=Clock())
    collector, fresh = collector_for(small(IMPALA), Env(Counting, lengths=(1000,)), 1, 2), []
    assert not list(mixture.batches(None))
    for newest in range(100):
        mixture.add(collector.rollout(), None)
        for batch in mixture.batches(None):
            numbers = (batch["observation"][:, 0, 0] / 2).tolist()
            assert batch["replayed"][:, 0].tolist() == [False] * 7 + [True] * 3
            assert all(newest - 10 < number <= newest for number in numbers[7:9]) and numbers[9] == newest
            fresh += numbers[:7]
        assert len(mixture.queue) < 7
    assert fresh == list(range(7, 98))  # the first seven were dropped while the buffer filled


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_it_learns_with_half_of_each_batch_replayed(engine, rule):
    algorithm, trainer = small(IMPALA, replay=rule, lr=1e-2), engine(1600, workers=0, num_envs=8)
    assert trainer.fit(algorithm, probes.MatchCue)["updates"] == 50
    assert trainer.evaluate(algorithm, probes.MatchCue)["return_mean"] > 0.9


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_a_buffer_of_one_trajectory_of_equal_steps_is_harmless(engine, rule):
    algorithm = small(IMPALA, replay=rule.replace(buffer_size=1, share=1))
    assert engine(128, workers=0, num_envs=1).fit(algorithm, probes.ConstantReward)["updates"] == 2


def test_a_users_rule_is_one_method_and_the_policy_loads_without_it(engine):
    class Newest(UniformReplay):
        def choose(self, stored, count):
            chosen.append(stored.read([stored.newest])["observation"][0, 0].item())
            return [stored.newest] * count

    chosen, trainer = [], engine(96, workers=0, num_envs=4)
    trainer.fit(small(IMPALA, replay=Newest()), Env(Counting, lengths=(100,)))
    assert chosen == [0, 8, 16] and load_policy(trainer.out).act([0.0]) in (0, 1)


def test_on_resuming_a_setting_fits_what_was_stored_or_is_refused(engine):
    trainer = engine(128, workers=0, num_envs=4)
    trainer.fit(small(IMPALA), "CartPole-v1")
    longer = trainer.replace(frames=256)
    for changes in ({"rollout_steps": 4}, {"replay": ()}, {"trust_region": 0.3}):
        with pytest.raises(UsageError, match="Start a new run"):
            longer.fit(small(IMPALA, **changes), "CartPole-v1", resume=trainer.out)
    assert longer.fit(small(IMPALA, replay="uniform"), "CartPole-v1", resume=trainer.out)["updates"] == 8


def test_mistakes_are_refused(engine):
    class Short(UniformReplay):
        def choose(self, stored, count):
            return [0]

    IMPALA(batch_size=160, replay=[UniformReplay(share=share) for share in (0.7, 0.2, 0.1)])
    for settings, message in [
        ({"replay": ["elite", "uniform", "uniform"]}, "add up to 1.5"),
        ({"replay": UniformReplay(share=0.3)}, "a multiple of 10"),
        ({"replay": "elit"}, "Did you mean 'elite'"),
        ({"replay": EliteReplay}, "a buffer such as"),
    ]:
        with pytest.raises(UsageError, match=message):
            IMPALA(**settings)
    with pytest.raises(UsageError, match="must return 4 slots"):
        engine(64, workers=0).fit(small(IMPALA, replay=Short()), "CartPole-v1")
    with pytest.raises(UsageError, match="Lower buffer_size"):
        engine(10**13, workers=0).fit(IMPALA(replay=UniformReplay(buffer_size=10**10)), "CartPole-v1")
    recipe = Recipe(IMPALA(replay=EliteReplay()), "CartPole-v1").override({"algorithm.replay.strategy": 2})
    assert recipe.algorithm.replays[0].strategy == 2
