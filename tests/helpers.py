"""Environments, callbacks and small algorithms that several test files use."""

import os
import random
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from lightrl import Callback, Env
from lightrl.algorithms import (
    A2C,
    A3C,
    C51,
    DDPG,
    DDQN,
    DQN,
    DRQN,
    IMPALA,
    LESSON,
    PPO,
    PQN,
    QRDQN,
    SAC,
    TD3,
    TQC,
    VPG,
    CrossQ,
    OffPolicy,
    Rainbow,
)
from lightrl.collect.collector import ArrayCollector, RolloutPlan
from lightrl.collect.source import WorkerSpec
from lightrl.replay import PrioritizedSampler, ReplayBuffer, Storage, UniformSampler
from lightrl.storage.metrics_file import read_rows

ROOT = Path(__file__).parent.parent
FIT_OR_RESUME = ["fit", "--algo=a2c", "--env=CartPole-v1", "--resume=auto", "--set=engine.eval_every=None", "--frames"]
_REPLAY = {"batch_size": 32, "warmup_frames": 64, "sequence_length": 8, "burn_in": 2}
_VALUES = {**_REPLAY, "target_every": 4, "n_step": 2, "updates_per_frame": 0.5, "lr": 2e-3}

# An algorithm joins the probe, resume and device tests with one line here.
SMALL = {
    A2C: {"rollout_steps": 8},
    A3C: {"rollout_steps": 8},
    VPG: {"rollout_steps": 16},
    PPO: {"rollout_steps": 16, "epochs": 2, "batch_size": 64},
    IMPALA: {"rollout_steps": 8, "batch_size": 64, "replay": "elite", "warmup_frames": 0},
    DQN: _VALUES,
    DDQN: _VALUES,
    DRQN: _VALUES,
    C51: {**_VALUES, "atoms": 21, "v_min": -2.5, "v_max": 2.5},
    QRDQN: {**_VALUES, "quantiles": 8},
    Rainbow: {**_VALUES, "atoms": 21, "v_min": -2.5, "v_max": 2.5},
    PQN: {"rollout_steps": 8, "sequence_length": 8, "epochs": 2, "batch_size": 64},
    LESSON: _VALUES,
    DDPG: _REPLAY,
    TD3: _REPLAY,
    SAC: _REPLAY,
    TQC: {**_REPLAY, "quantiles": 8},
    CrossQ: _REPLAY,
}


def small(method, **settings):
    return method(**{"hidden": (32,), "core_size": 16, **SMALL[method], **settings})


def uses_replay(method):
    return issubclass(method, OffPolicy)


def is_continuous(method):
    return issubclass(method, DDPG | SAC)


def task_for(method):
    return "Pendulum-v1" if is_continuous(method) else "CartPole-v1"


def built(algorithm, env):
    envs = Env.of(env).make(1)
    envs.reset(0)
    algorithm.ensure_built(envs.spaces)
    envs.close()
    return algorithm


def collector_for(algorithm, env, num_envs, steps, seed=0, **plan):
    placement = WorkerSpec(Env.of(env), 0, num_envs, seed, seed, torch.device("cpu"))
    return ArrayCollector(built(algorithm, env).policy, RolloutPlan(steps, **plan), placement)


def replay_buffer(capacity, num_envs, plan, priority_exponent=None, depths=None, allocator=None):
    sampler = UniformSampler() if priority_exponent is None else PrioritizedSampler(priority_exponent)
    replay = ReplayBuffer(Storage(capacity, num_envs, depths, allocator), sampler, plan)
    replay.seed(0)
    return replay


def replayed(algorithm, env, count):
    """A sample of its own exploring play. Its weights are then shaken, so that no two networks are equal."""
    torch.manual_seed(0)
    np.random.seed(0)
    rollout = collector_for(algorithm, env, 4, 40, sequence_length=algorithm.sample_plan.state_every).rollout()
    replay = replay_buffer(160, 4, algorithm.sample_plan)
    if algorithm.reward_pipeline.novelty is not None:
        rollout = algorithm.reward_pipeline.take_in(rollout, algorithm.gamma)
    replay.add(algorithm.annotate(rollout))
    for parameter in algorithm.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return replay.sample(count)


def same_weights(one, other):
    one, other = (each if isinstance(each, dict) else each.state_dict() for each in (one, other))
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def checkpoint_of(run, name="last.ckpt"):
    return torch.load(Path(run, "checkpoints", name), weights_only=True)


def lightrl_command(*words, cwd=None, **variables):
    command = [sys.executable, "-m", "lightrl", *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=300)


class Witness(Callback):
    """Keeps everything that the hooks are given."""

    def __init__(self):
        self.rollouts, self.episodes, self.evaluations, self.rows, self.paths = [], [], [], [], []

    def on_rollout(self, run, batch):
        self.rollouts.append(batch.clone())

    def on_episode(self, run, episode):
        self.episodes.append(episode)

    def on_evaluation(self, run, results):
        self.evaluations.append((run.clock.frames, results))

    def on_metrics(self, run, row):
        self.rows.append(row)

    def on_checkpoint(self, run, path):
        assert path.is_file()
        self.paths.append(path.name)


class StopAt(Callback):
    def __init__(self, frames):
        self.frames = frames

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.clock.frames >= self.frames:
            trainer.should_stop = True


class Counting(gym.Env):
    """The observation counts the episode's steps, and each pays 1. A seed picks among `lengths`."""

    def __init__(self, lengths=(5,), truncate=True, continuous=False):
        self.observation_space = Box(0, 1000, (1,), np.float32)
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.lengths, self.truncate = lengths, truncate
        self.length, self.count = lengths[0], np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.length = self.lengths[seed % len(self.lengths)]
        self.count[:] = 0
        return self.count, {}  # always the same array, which the boundary must copy

    def step(self, action):
        self.count += 1
        ended = bool(self.count[0] == self.length)
        observation = self.count.copy() if ended else self.count  # Gymnasium's own vector environments keep this one
        return observation, 1.0, ended and not self.truncate, ended and self.truncate, {}


class Strict(gym.Env):
    """Shows random members of any observation space, and raises at any action outside its action space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.time = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)) and action.dtype == self.action_space.dtype, action
        self.time += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.time == 6, {}


class Noisy(gym.ObservationWrapper):
    """Draws from all three global generators."""

    def observation(self, observation):
        return observation + np.float32(0.01 * (np.random.rand() + random.random() + torch.rand(()).item()))


def noisy(name="CartPole-v1", steps=30):
    return Noisy(gym.make(name, max_episode_steps=steps))


def learning_columns(run):
    rows = read_rows(run / "metrics.csv")
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]


def blobs(count):
    """[count, 8, 8] grey pictures of a bright square on a faint slope."""
    pictures = np.tile(np.arange(64, dtype=np.uint8).reshape(8, 8), (count, 1, 1))
    for number, picture in enumerate(pictures):
        picture[number % 6 : number % 6 + 3, number // 6 % 6 : number // 6 % 6 + 3] = 255
    return pictures
