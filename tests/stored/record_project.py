"""Records a user's whole project folder, with its code and its runs: `python record_project.py`.

Run it with a release installed. It writes that format version's archive, and never replaces one that is there.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from lightrl.storage import FORMAT_VERSION

TASK = """
import gymnasium as gym
import numpy as np


class Walk(gym.Env):
    def __init__(self):
        self.observation_space, self.action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = int(self.np_random.integers(3)), 0
        return np.float32([self.place]), {}

    def step(self, action):
        self.place, self.time = self.place + 2 * int(action) - 1, self.time + 1
        return np.float32([self.place]), 1.0, False, self.time == 5, {}


def bowl(point):
    return float(np.square(point - 1).sum())
"""

SCRIPT = """
import gymnasium as gym
import numpy as np
from torch import nn

from lightrl import Data, Engine, Env, Linear, Recipe
from lightrl.algorithms import A2C, A3C, CMAES, DQN, PPO, VAE
from lightrl.envs.probes import MatchCue
from lightrl.experiments import sweep


class Calm(PPO):
    def __init__(self, *, logit_cost=1e-3, **ppo):
        super().__init__(**ppo)
        self.logit_cost = logit_cost

    def loss(self, batch):
        loss = super().loss(batch)
        loss.terms["logit_size"] = self.logit_cost * loss.outputs["logits"].square().mean(-1)
        return loss


class Projection(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 4), nn.Tanh())


def raw_atari():
    import ale_py

    return gym.wrappers.TimeLimit(ale_py.AtariEnv("breakout", obs_type="ram"), 50)


def engine(name, **settings):
    small = {"frames": 48, "num_envs": 3, "eval_every": None, "checkpoint_every": None, "eval_episodes": 2}
    return Engine(out=name and f"runs/{name}", **small | settings)


def a2c(**settings):
    return A2C(hidden=(2,), rollout_steps=8, **settings)


ENVS = {
    "cartpoles": "lightrl/CartPoleNoVelocity-v0",
    "pendulums": "lightrl/PendulumNoVelocity-v0",
    "harlow": "lightrl/Harlow1DRecurring-v0",
    "single-harlow": Env("lightrl/Harlow1D-v0", max_episode_steps=30),
    "catch": "lightrl/Catch-v0",
    "probe": MatchCue,
    "minigrid": Env("MiniGrid-Empty-5x5-v0", max_episode_steps=20),
    "atari": Env("atari:Breakout", backend="ale", screen_size=8, max_episode_steps=50),
    "raw-atari": raw_atari,
    "mujoco": Env("InvertedPendulum-v5", max_episode_steps=20),
    "file": "task.py:Walk",
}
for name, env in ENVS.items():
    engine(name, num_envs=1 if name in ("atari", "raw-atari", "mujoco") else 3).fit(a2c(image_layout="flat"), env)
calm = Calm(logit_cost=0.01, lr=Linear(1e-3), hidden=(2,), rollout_steps=8, encoder=Projection)
engine("objects").fit(calm, Env(lambda: gym.make("CartPole-v1")))
engine("held", num_envs=None).fit(VAE(hidden=(2,), latent_size=2, batch_size=8), Data(np.eye(10, dtype=np.float32)))
engine("objective", num_envs=None).fit(CMAES(start=[0.0, 0.0]), "task.py:bowl")
dqn = DQN(hidden=(2,), batch_size=8, warmup_frames=16, exploration="epsilon_z")
engine("workers", workers=2, num_envs=2).fit(dqn, "CartPole-v1")
engine("hogwild", workers=1, num_envs=2).fit(A3C(hidden=(2,), rollout_steps=8), "CartPole-v1")
engine(None).fit(a2c(), "CartPole-v1", resume="auto")
engine(None).fit(a2c(), "task.py:Walk", resume="auto")
recipe = Recipe(a2c(), "CartPole-v1", engine(None, eval_every=24))
sweep(recipe, seeds=2, grid={"algorithm.lr": [0.001, 0.01]}, out="runs/sweep")
"""

NAMES = """
import json
from lightrl import Convolutions, Data, Env, Linear
from lightrl.algorithms import DQN, IMPALA, METHODS, PPO, VAE
from lightrl.storage.folder import name_by_settings
from lightrl.exploration import RND
from lightrl.replay import EliteReplay

commands = [f"METHODS[{name!r}](), {'Data' if 'vae' in name else 'Env'}('CartPole-v1')" for name in METHODS]
commands += [
    "PPO(lr=Linear(1e-3, after=0.5), hidden=(8, 8), encoder=Convolutions(width=8)), Env('Pendulum-v1', g=3.0)",
    "DQN(exploration=RND(0.1), gamma=0.99), Env('MiniGrid-Empty-5x5-v0')",
    "IMPALA(replay=[EliteReplay(share=0.25)]), Env('atari:Pong')",
    "PPO(encoder=VAE(latent_size=2).as_encoder()), Env('lightrl/Catch-v0')",
]
print(json.dumps({each: name_by_settings("name", *eval(each), 3).name for each in commands}))
"""


if __name__ == "__main__":
    path = Path(__file__).resolve().parent / f"format-{FORMAT_VERSION}-project.zip"
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        os.chdir(scratch)
        Path("task.py").write_text(TASK)
        Path("script.py").write_text(SCRIPT)
        subprocess.run([sys.executable, "script.py"], check=True)
        names = json.loads(subprocess.check_output([sys.executable, "-c", NAMES]))
        Path("automatic-names.json").write_text(json.dumps(names, indent=2))
        for file in sorted(Path().rglob("*")):
            if file.is_file() and file.name not in ("best.ckpt", ".lock") and file.suffix not in (".log", ".pyc"):
                archive.write(file)
