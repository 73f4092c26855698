"""Containers, clusters and their file systems, with the outside condition simulated."""

import copy
import errno
import fcntl
import os
import subprocess
import sys

import lightning
import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import Counting, Strict, Witness, collector_for, replay_buffer, same_weights, small
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightrl import Callback, Engine, Recipe, UsageError
from lightrl.algorithms import A2C, A3C, CMAES, DQN, IMPALA, PPO
from lightrl.experiments.launching import gpus_for
from lightrl.replay import SamplePlan
from lightrl.runtime import devices, machine
from lightrl.storage import files
from lightrl.storage.folder import locked


def deep(space):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(200)))


@pytest.mark.parametrize("method", [A3C, PPO])
def test_workers_take_a_network_of_hundreds_of_tensors(engine, method):
    agent = small(method, encoder=deep)
    Engine().evaluate(agent, "CartPole-v1", episodes=1)
    before = agent.critic[-1].bias.clone()
    engine(64, workers=1, num_envs=2, max_restarts=0).fit(agent, "CartPole-v1")
    assert not torch.equal(agent.critic[-1].bias, before)


def test_a_batch_of_hundreds_of_leaves_comes_through_the_pipe_unchanged(engine):
    def make():
        return Strict(Dict({f"key{number}": Box(0, 1, (1,)) for number in range(150)}), Discrete(2))

    seen = [Witness(), Witness()]
    for workers in (0, 1):
        engine(16, workers=workers, num_envs=2, max_restarts=0, callbacks=[seen[workers]]).fit(small(A2C), make)
    assert (seen[0].rollouts[0]["observation"] == seen[1].rollouts[0]["observation"]).all()


def test_without_shared_memory_workers_give_the_same_run_and_a3c_names_the_remedy(engine, monkeypatch):
    engine(64, workers=1, num_envs=2).fit(roomy := small(PPO), "CartPole-v1")
    monkeypatch.setattr(machine, "free_shared_memory", lambda: 100)
    engine(64, workers=1, num_envs=2).fit(cramped := small(PPO), "CartPole-v1")
    assert same_weights(roomy, cramped)
    with pytest.raises(UsageError, match="--shm-size"):
        engine(64, workers=1).fit(small(A3C), "CartPole-v1")


@pytest.mark.parametrize("version", [1, 2])
def test_the_limits_of_a_nested_cgroup_hold(tmp_path, monkeypatch, engine, version):
    limits = {"job/memory.max": "500000000", "job/step/memory.max": "max", "job/step/cpu.max": "50000 100000"}
    membership = "0::/job/step\n"
    if version == 1:
        limits = {"memory/job/memory.limit_in_bytes": "500000000"}
        limits |= {"cpu/job/cpu.cfs_quota_us": "100000", "cpu/job/cpu.cfs_period_us": "100000"}
        membership = "3:memory:/job/step\n2:cpu,cpuacct:/job/step\n"
    for name, content in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.total_memory(), machine.cores()) == (500_000_000, 1)
    with pytest.raises(UsageError, match="Replay needs"):
        engine(20_000_000).fit(DQN(buffer_size=20_000_000), "CartPole-v1")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_blocks_no_run(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    (tmp_path / ".lock").write_text("1\nanother-node\n")
    with locked(tmp_path), locked(tmp_path):
        assert (tmp_path / ".lock").exists()


def test_learners_ignore_a_launchers_rank_and_seed(engine, monkeypatch):
    class Draw(Callback):
        def on_start(self, run):
            self.drawn = np.random.rand()

    for name in ("NODE_RANK", "GROUP_RANK", "RANK", "SLURM_PROCID"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert engine(64, learners=2, num_envs=2, callbacks=[draw := Draw()]).fit(small(A2C), "CartPole-v1")["frames"] == 64
    assert draw.drawn != np.random.RandomState(7).rand() and os.environ["PL_GLOBAL_SEED"] == "7"


def test_lightnings_progress_bar_works(engine):
    bar = lightning.pytorch.callbacks.TQDMProgressBar()
    assert engine(32, num_envs=2, callbacks=[bar]).fit(small(A2C), "CartPole-v1")["status"] == "finished"


def test_workers_start_under_a_long_temporary_folder(tmp_path):
    (long := tmp_path / ("t" * 90)).mkdir()
    words = [sys.executable, "-m", "lightrl", "fit", "--algo=a2c", "--env=CartPole-v1", "--frames=64", "--workers=1"]
    done = subprocess.run(words, cwd=tmp_path, env=os.environ | {"TMPDIR": str(long)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_evolution_keeps_off_mps(engine, monkeypatch):
    monkeypatch.setattr(devices, "find_several", lambda name, count: (torch.device("mps:0"),))
    assert engine(8, accelerator="auto").fit(CMAES(start=[1.0, 1.0]), lambda x: float(x @ x))["status"] == "finished"
    with pytest.raises(UsageError, match="float64"):
        engine(8, accelerator="mps").fit(CMAES(), "CartPole-v1")


def test_a_file_that_windows_has_open_is_replaced_once_it_is_free(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, type(tmp_path).replace

    def reluctant(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(type(tmp_path), "replace", reluctant)
    files.write_json(tmp_path / "summary.json", {"score": float("nan")})
    assert "null" in (tmp_path / "summary.json").read_text()


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ({}, 0),
        ({"accelerator": "cuda:0"}, 1),
        ({"accelerator": "gpu", "learners": 2}, 2),
        ({"workers": 1, "worker_devices": ["cuda:1"]}, 2),
        ({"evaluators": 1, "evaluator_devices": ["gpu"]}, 1),
    ],
)
def test_a_sweeps_task_reserves_the_gpus_that_it_names(settings, gpus):
    assert gpus_for(Recipe(A2C(), "CartPole-v1", Engine(**settings)), available=0) == gpus


@pytest.mark.parametrize(
    "make",
    [
        lambda: DQN(hidden=1, batch_size=1, updates_per_frame=0.002, warmup_frames=0, prioritized=True, encoder=first),
        lambda: IMPALA(hidden=1, replay="uniform", rollout_steps=8, batch_size=64, warmup_frames=0, encoder=first),
    ],
)
def test_ten_times_the_frames_write_about_ten_times_the_bytes(engine, make):
    def written(frames):
        before, settings = psutil.Process().io_counters().write_chars, {"checkpoint_every": 256, "workers": 0}
        engine(frames, num_envs=8, **settings).fit(make(), lambda: Strict(Box(0, 1, (500,)), Discrete(2)))
        return psutil.Process().io_counters().write_chars - before

    assert written(5120) < 12 * written(512)


def first(space):
    return nn.AdaptiveAvgPool1d(1)


@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2)])
def test_replay_keeps_what_fits_when_the_environments_change(engine, tmp_path, capsys, before, after):
    engine(128, out=tmp_path, num_envs=before, checkpoint_every=32).fit(small(DQN), "CartPole-v1")
    engine(192, out=tmp_path, num_envs=after, console=True).fit(agent := small(DQN), "CartPole-v1", resume=tmp_path)
    kept = 128 * min(after / before, 1)
    assert f"keeps {kept:.0f} of its 128" in capsys.readouterr().out and len(agent.replay) == kept + 64


@given(st.data())
def test_replay_saved_in_parts_gives_the_same_samples(data):
    depth, exponent = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([None, 0.5]))
    collector = collector_for(small(DQN, frame_stack=depth), lambda: Counting((2, 5, 7)), 3, 4)

    def new(num_envs=3):
        return replay_buffer(36, num_envs, SamplePlan(0.9, 2), exponent, {("observation",): depth})

    replay, parts, waiting = new(), {}, [[], [], []]
    for number in range(data.draw(st.integers(1, 12))):
        for env in data.draw(st.lists(st.integers(0, 2), min_size=not number, max_size=3)):  # as workers out of step
            if not waiting[env]:
                for rows, row in zip(waiting, collector.rollout().split(1), strict=True):
                    rows.append(row)
            replay.add(waiting[env].pop(0))
        replay.prioritize(slots := replay.sample(2)["slot"], slots.float())
        part, needed = replay.take_part(number, whole=not number)
        parts = {each: parts[each] for each in needed} | {number: copy.deepcopy(part)}
        if data.draw(st.booleans()):
            (loaded := new()).load_parts(parts)
            assert (loaded.sample(64) == replay.sample(64)).all()
            replay = loaded
    (wider := new(4)).load_parts(parts)
    if len(wider):
        sample = wider.sample(64)
        steps = (sample["next", "observation"] - sample["observation"]).flatten(2)[..., -1]
        assert torch.equal(sample["next", "reward"].flatten(), torch.where(steps.flatten() == 2, 1.9, 1.0))
