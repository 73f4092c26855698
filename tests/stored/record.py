"""Records the runs that tests/test_stored_runs.py opens. Run it once for each new format version, and keep the old."""

import json
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np

from lightrl import Engine, load_policy
from lightrl.algorithms import DQN, LESSON, PPO, SAC, TD3
from lightrl.exploration import RND
from lightrl.storage import FORMAT_VERSION

REPLAY = {"hidden": (4,), "batch_size": 16, "warmup_frames": 16, "updates_per_frame": 0.25}
RUNS = {
    "ppo": (PPO(hidden=(4,), core="lstm", core_size=4, rollout_steps=16, batch_size=32), "Pendulum-v1"),
    "td3": (TD3(**REPLAY, core="gru", core_size=4, sequence_length=4), "Pendulum-v1"),
    "sac": (SAC(**REPLAY, prioritized=True), "Pendulum-v1"),
    "dqn": (DQN(**REPLAY, dueling=True, frame_stack=2, exploration=RND()), "CartPole-v1"),
    "lesson": (LESSON(**REPLAY), "CartPole-v1"),
}

if __name__ == "__main__":
    folder = Path(__file__).parent / f"format-{FORMAT_VERSION}"
    folder.mkdir()
    os.chdir(folder)
    for name, (algorithm, env) in RUNS.items():
        Engine(frames=64, num_envs=2, out=name, eval_every=None, checkpoint_every=None).fit(algorithm, env)
        Path(name, "checkpoints", "best.ckpt").unlink()  # a copy of the last
        observations = np.random.default_rng(0).normal(size=(20, *gym.make(env).observation_space.shape)).round(2) * 3
        policy = load_policy(name)
        policy.reset()
        actions = [np.asarray(policy.act(observation, reward=1.0)).tolist() for observation in observations]
        Path(name, "acting.json").write_text(json.dumps({"observations": observations.tolist(), "actions": actions}))
    shutil.make_archive(str(folder), "zip")
    shutil.rmtree(folder)
