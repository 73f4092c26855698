"""Records the runs that tests/test_stored_runs.py opens: `python record.py NAME...`.

It adds them to this format version's archive, and never replaces one that is there.
"""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch

from lightrl import Data, Engine, Env, load_policy
from lightrl.algorithms import CEM, CMAES, DQN, IMPALA, LESSON, PPO, SAC, TD3, VAE, ConvVAE, Evolution, OpenAIES
from lightrl.exploration import RND
from lightrl.storage import FORMAT_VERSION

REPLAY = {"hidden": (4,), "batch_size": 16, "warmup_frames": 16, "updates_per_frame": 0.25}
EVOLVED, SWING = {"hidden": (2,), "population": 4}, Env("Pendulum-v1", max_episode_steps=4)
RUNS = {
    "ppo": (PPO(hidden=(4,), core="lstm", core_size=4, rollout_steps=16, batch_size=32), "Pendulum-v1"),
    "td3": (TD3(**REPLAY, core="gru", core_size=4, sequence_length=4), "Pendulum-v1"),
    "sac": (SAC(**REPLAY, prioritized=True), "Pendulum-v1"),
    "dqn": (DQN(**REPLAY, dueling=True, frame_stack=2, exploration=RND()), "CartPole-v1"),
    "lesson": (LESSON(**REPLAY), "CartPole-v1"),
    "impala": (
        IMPALA(hidden=(4,), rollout_steps=4, batch_size=16, replay="elite", warmup_frames=0, compress=True),
        "CartPole-v1",
    ),
    "cmaes": (CMAES(**EVOLVED), SWING),
    "cem": (CEM(**EVOLVED, core="gru", core_size=2), SWING),
    "openaies": (OpenAIES(**EVOLVED), SWING),
    "convvae": (ConvVAE(channels=(2, 2), latent_size=2, batch_size=16), Data("lightrl/Catch-v0", frames=20)),
}


def record(name: str) -> None:
    algorithm, env = RUNS[name]
    num_envs = None if isinstance(algorithm, Evolution | VAE) else 2
    engine = Engine(frames=64, workers=0, num_envs=num_envs, out=name, eval_every=None, checkpoint_every=None)
    engine.fit(algorithm, env)
    for needless in ("checkpoints/best.ckpt", ".lock"):  # the first is a copy of the last
        Path(name, needless).unlink(missing_ok=True)
    if isinstance(algorithm, VAE):
        codes = torch.linspace(-1, 1, 2)[None]
        acting = {"codes": codes.tolist(), "decoded": algorithm.decode(codes).tolist()}
    else:
        shape = Env.of(env).make_one().observation_space.shape
        observations, policy = np.random.default_rng(0).normal(size=(20, *shape)).round(2) * 3, load_policy(name)
        policy.reset()
        actions = [np.asarray(policy.act(observation, reward=1.0)).tolist() for observation in observations]
        acting = {"observations": observations.tolist(), "actions": actions}
    Path(name, "acting.json").write_text(json.dumps(acting))


if __name__ == "__main__":
    path = Path(__file__).parent / f"format-{FORMAT_VERSION}.zip"
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        os.chdir(scratch)
        for name in sys.argv[1:]:
            if f"{name}/config.json" not in archive.namelist():
                record(name)
                for file in sorted(Path(name).rglob("*")):
                    archive.write(file)
