"""Replay stores each frame once, and says first whether it fits."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import StopAt, Strict, collector_for, replay_buffer, same_weights, small
from hypothesis import given
from hypothesis import strategies as st

from lightrl import Env, UsageError
from lightrl.algorithms import DQN, DRQN
from lightrl.replay import SamplePlan
from lightrl.replay.allocator import Allocator


class Film(gym.Env):
    """Random pictures, in episodes of random length that end either way. `count` counts their steps."""

    observation_space = Dict(picture=Box(0, 255, (8, 8, 2), np.uint8), count=Box(0, 255, (8, 8), np.uint8))
    action_space = Discrete(2)

    def __init__(self, lengths=(1, 2, 3, 9), truncates=0.5):
        self.lengths, self.truncates = lengths, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.choice(self.lengths)
        return self.show(), {}

    def show(self):
        picture = self.np_random.integers(256, size=(8, 8, 2), dtype=np.uint8)
        return {"picture": picture, "count": np.full((8, 8), self.time % 256, np.uint8)}

    def step(self, action):
        self.time += 1
        ended, cut = self.time == self.length, self.np_random.random() < self.truncates
        return self.show(), 1.0, ended and not cut, ended and cut, {}


def film_replay(capacity, plan, depth, allocator=None):
    depths = {("observation", name): depth for name in Film.observation_space}
    return replay_buffer(capacity, 2, plan, None, depths, allocator)


@given(
    depth=st.integers(1, 4),
    length=st.integers(1, 4),
    n_step=st.integers(1, 3),
    held=st.integers(3, 14),
    skipped=st.integers(0, 2),
    rollouts=st.integers(1, 12),
    seed=st.integers(0, 99),
)
def test_stacks_and_sequences_equal_a_naive_stores(depth, length, n_step, held, skipped, rollouts, seed):
    agent = DRQN(hidden=(), core_size=2, frame_stack=depth, time_aware=True, image_layout="hwc")
    collector, plan = collector_for(agent, Film, 2, 3, seed), SamplePlan(0.9, n_step, length, 2)
    replay, added = film_replay(2 * held, plan, depth), [collector.rollout() for _ in range(skipped + rollouts)]
    for index, rollout in enumerate(added[skipped:]):  # so it may start in the middle of an episode
        if index == rollouts // 2:
            saved, _ = replay.take_part(0, whole=True)
            replay = film_replay(2 * held, plan, depth)
            replay.load_parts({0: saved})
        replay.add(rollout)
    naive, total = torch.cat(added[skipped:], 1), 3 * rollouts
    slots = replay.storage.held_slots()
    samples = replay.gather(slots)
    for name in ("picture", "count", "time"):
        before, after = naive["observation", name], naive["next", "observation", name]
        now, reached = samples["observation", name], samples["next", "observation", name]
        window, earlier = samples["window", "observation", name], samples["burn_in", "observation", name]
        assert now.dtype == before.dtype
        for row, (env, start) in enumerate(zip(slots // held, replay.storage.times(slots), strict=True)):
            end = next((t for t in range(start, total) if naive["next", "done"][env, t]), total - 1)
            steps = torch.arange(start, start + length).clamp(max=end)
            assert torch.equal(now[row], before[env, steps])
            assert torch.equal(reached[row], after[env, (steps + n_step - 1).clamp(max=end)])
            spanned = torch.arange(start, start + length + n_step - 1).clamp(max=end)
            assert torch.equal(window[row], torch.cat([before[env, start, None], after[env, spanned]]))
            if samples["burn_in", "held"][row]:
                assert torch.equal(earlier[row], before[env, start - 2 : start])


def test_the_step_that_meets_a_time_limit_leads_to_the_last_frame_and_bootstraps(engine):
    algorithm = small(DQN, frame_stack=3, n_step=1, gamma=0.9)
    engine(16, num_envs=1).fit(algorithm, Env(Film, lengths=(5,), truncates=1))
    sample = algorithm.replay.gather(np.array([4, 5]))
    assert sample["observation", "count"][:, 0, :, 0, 0].tolist() == [[2, 3, 4], [0, 0, 0]]
    assert sample["next", "observation", "count"][:, 0, :, 0, 0].tolist() == [[3, 4, 5], [0, 0, 1]]
    assert sample["next", "discount"].flatten().tolist() == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize(("episode", "most_frames"), [(100_000, 132), (4, 180)])
def test_memory_stays_bounded(episode, most_frames):
    collector = collector_for(DQN(hidden=(), frame_stack=4), Env(Film, lengths=(episode,)), 2, 20)
    replay = film_replay(120, SamplePlan(0.9), 4)
    for _ in range(20):
        replay.add(collector.rollout())
    frames = replay.storage.frames["observation", "picture"]
    assert frames.ring.dtype == torch.uint8 and frames.ring.nbytes + frames.pool.nbytes <= most_frames * 128


def screens():
    return Strict(Box(0, 255, (84, 84), np.uint8), Discrete(2))


def test_the_size_is_said_and_checked_before_anything_is_written(engine, monkeypatch, capsys):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9, total=10**10))
    trainer = engine(10**7, console=True, callbacks=[StopAt(1)])
    with pytest.raises(UsageError, match=r"needs 7.10 GB in memory, where 1.00 GB is free.*buffer_size.*replay_folder"):
        trainer.fit(DQN(frame_stack=4), screens)
    assert not trainer.out.exists()
    trainer.fit(DQN(frame_stack=4, buffer_size=100_000), screens)
    assert "Replay will grow to 710.0 MB in memory" in capsys.readouterr().out
    assert sum(path.stat().st_size for path in trainer.out.glob("checkpoints/replay-*.pt")) < 10**6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"buffer_size": 1e15}, "Replay needs .* in memory"),
        ({"buffer_size": 1e15, "replay_folder": "."}, "Replay needs .* another replay_folder"),
        ({"replay_folder": "file/below"}, "Cannot write in replay_folder"),
        ({"replay_device": "cuda:99"}, "'cuda:99' was asked for"),
        ({"replay_device": "cuda", "replay_folder": "."}, "either on a GPU or on disk"),
    ],
)
def test_a_replay_with_nowhere_to_go_is_refused(engine, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=message):
        engine(1000).fit(DQN(**settings), screens)


def test_replay_on_disk_learns_and_resumes_the_same_and_leaves_no_file(engine, tmp_path):
    settings = {"frame_stack": 2, "buffer_size": 96, "updates_per_frame": 0.1}
    in_memory, broken = small(DQN, **settings), engine(256)
    engine(256).fit(in_memory, Film)
    on_disk = small(DQN, replay_folder=tmp_path / "scratch", **settings)
    broken.replace(callbacks=[StopAt(128)]).fit(on_disk.replace(), Film)
    broken.fit(on_disk, Film, resume=broken.out)
    assert same_weights(in_memory, on_disk) and not list((tmp_path / "scratch").iterdir())
    assert isinstance(on_disk.replay.storage.fields["action",].base, np.memmap)


def test_observations_stay_on_the_replays_device():
    replay = film_replay(40, SamplePlan(0.9), 2, Allocator(torch.device("meta")))
    replay.add(collector_for(DQN(hidden=(), frame_stack=2), Film, 2, 9).rollout())
    assert replay.sample(30)["next", "observation", "picture"].is_meta
