"""Records a project with a run of every method and of each feature that has state: `python record_features.py`.

Run it with a release installed. It writes that format version's archive, and never replaces one that is there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from lightrl.storage import FORMAT_VERSION

HERE = Path(__file__).resolve().parent

OWN = '''
"""A user's own class, and how the actions that each run must repeat are taken."""

import numpy as np
from gymnasium.spaces import flatten
from torch import nn

from lightrl.algorithms import DQN, MultiAgent


class IDQN(MultiAgent, DQN):
    pass


class Predicting(DQN):
    def build(self, spaces):
        super().build(spaces)
        self.reward_model = nn.Linear(self.policy.trunk.size, 1)

    def loss(self, batch):
        loss = super().loss(batch)
        loss.terms["reward"] = (self.reward_model(loss.outputs["features"])[..., 0] - batch["next", "reward"]).square()
        return loss


def actions_of(policy):
    """Those for twelve made-up observations, as flat numbers."""
    is_team = hasattr(policy, "groups")
    policy.reset()
    actions = []
    for agent, spaces in (policy.spaces.agents if is_team else {None: policy.spaces}).items():
        rng = np.random.default_rng(0)
        for _ in range(12):
            seen = made_up(spaces.observation, rng)
            mask = np.ones(spaces.actions.options, bool) if spaces.masked else None
            if is_team:
                action = policy.act({agent: seen}, {agent: 1.0}, action_mask={agent: mask})[agent]
            else:
                action = policy.act(seen, 1.0, action_mask=mask)
            actions += flatten(spaces.action, action).tolist()
    return actions


def made_up(space, rng, is_mask=False):
    if hasattr(space, "keys"):
        return {key: made_up(each, rng, is_mask or key == "action_mask") for key, each in space.items()}
    if is_mask:
        return np.ones(space.shape, space.dtype)
    if not space.shape:
        return int(rng.integers(space.n))
    low, high = getattr(space, "low", 0), getattr(space, "high", 1)
    return np.clip(2 * rng.normal(size=space.shape), low, high).astype(space.dtype)
'''

SCRIPT = """
import json
import os
from pathlib import Path

import games, goals, own, simulators, tasks

from lightrl import Callback, Data, Engine, Env, Recipe, load_policy
from lightrl.algorithms import *
from lightrl.cli import main
from lightrl.experiments import evaluate_baseline, search, sweep
from lightrl.exploration import RND, CorrelatedNoise

os.environ["MINARI_DATASETS_PATH"] = os.path.abspath("minari")
CART, SWING = Env("CartPole-v1", max_episode_steps=11), Env("Pendulum-v1", max_episode_steps=11)
ON = dict(hidden=(4,), rollout_steps=8)
EPOCHS = dict(ON, epochs=2, batch_size=16)
REPLAY = dict(hidden=(4,), batch_size=16, warmup_frames=16, updates_per_frame=0.25)
OFFLINE = dict(hidden=(4,), batch_size=8)
expected = {}


class Harder(Callback):
    def on_start(self, run):
        run.envs.set_attr("level", 2)


def fit(name, algorithm, env, **settings):
    small = dict(frames=64, num_envs=2, workers=0, eval_every=64, checkpoint_every=None, eval_episodes=2)
    Engine(out=f"runs/{name}", console=False, **small | settings).fit(algorithm, env)
    expected[name] = own.actions_of(load_policy(f"runs/{name}")) if hasattr(algorithm, "policy") else None


fit("a2c", A2C(**ON), CART)
fit("a3c", A3C(**ON, core="rgu", core_size=4), CART)
fit("vpg", VPG(**ON), SWING)
fit("ppo", PPO(**EPOCHS, desired_kl=0.01), SWING)
fit("impala", IMPALA(**ON, batch_size=16, replay="uniform", warmup_frames=0, clip_rewards="sign"), SWING)
fit("pqn", PQN(**EPOCHS), CART)
for method in DQN, DDQN, LESSON, SAC:
    fit(method.__name__.lower(), method(**REPLAY), CART)
fit("drqn", DRQN(**REPLAY, core_size=4, sequence_length=4), CART)
fit("c51", C51(**REPLAY, atoms=11), CART)
fit("qrdqn", QRDQN(**REPLAY, quantiles=4), CART)
fit("rainbow", Rainbow(**REPLAY, atoms=11, v_min=-5, v_max=20), CART)
fit("ddpg", DDPG(**REPLAY, exploration=CorrelatedNoise()), SWING)
fit("td3", TD3(**REPLAY, normalize_rewards=True, normalize_observations=True), SWING)
fit("tqc", TQC(**REPLAY, quantiles=4), SWING)
fit("crossq", CrossQ(**REPLAY), SWING)
for method in CMAES, CEM, OpenAIES:
    short = Env("Pendulum-v1", max_episode_steps=4)
    fit(method.__name__.lower(), method(hidden=(2,), population=4), short, num_envs=None)
fit("vae", VAE(hidden=(4,), latent_size=2, batch_size=16), Data("lightrl/Catch-v0", frames=20), num_envs=None)

fit("transformer", PPO(**EPOCHS, core="transformer", core_size=8), CART)
fit("transformer-replay", DQN(**REPLAY, core="transformer", core_size=8, sequence_length=4), CART)
fit("mingru-simba", SAC(**REPLAY, core="mingru", core_size=4, encoder="simba", sequence_length=4), SWING)
fit("rnd-ppo", PPO(**EPOCHS, exploration=RND(0.1)), CART)
fit("rnd-sac", SAC(**REPLAY, exploration=RND(0.1)), SWING)
fit("rnd-dqn", DQN(**REPLAY, exploration=RND(0.1)), CART)
fit("hindsight", DQN(**REPLAY, hindsight=True), Env("goals.py:BitFlipping", bits=5))
fit("nested-actions", PPO(**EPOCHS), "tasks.py:Mixed")
fit("info-privileged", PPO(**EPOCHS, info_keys="cost", privileged_keys="state"), "tasks.py:Windy", callbacks=[Harder()])
fit("subclass", own.Predicting(**REPLAY), CART)
fit("array-cartpoles", PPO(**EPOCHS), "CartPole-v1", num_envs=4)
fit("array-pendulums", PPO(**EPOCHS), "Pendulum-v1", num_envs=4)
fit("functional", PPO(**EPOCHS), "lightrl/Pendulum-v1", num_envs=4)
fit("functional-replay", DQN(**REPLAY), "lightrl/CartPole-v1", num_envs=4)
fit("staggered", PPO(**EPOCHS), Env("Pendulum-v1", max_episode_steps=600))
fit("fine-tuned", DQN(**REPLAY), CART, init_from="runs/dqn")

fit("team", IPPO(**EPOCHS), "games.py:Relay")
fit("team-state", MAPPO(**EPOCHS, core="gru", core_size=4), "games.py:Relay")
fit("team-replay", own.IDQN(**REPLAY), "games.py:Relay")
fit("self-play", IPPO(**EPOCHS, pool_size=2), "games.py:Nim")
fit("tictactoe", IPPO(**EPOCHS, pool_size=2), "pettingzoo.classic.tictactoe_v3:env")
for dialect in simulators.DIALECTS:
    name = dialect.__name__
    fit(f"simulator-{name.lower()}", PPO(**EPOCHS), Env(f"simulators.py:{name}", limit=11))
fit("simulator-replay", SAC(**REPLAY), Env("simulators.py:SameStep", limit=11))

for out in "swings.npz", "minari:stored/swings-v0":
    assert main(["record", "runs/ppo", "--episodes", "4", "--sample", "--out", out]) == 0
fit("bc", BC(**OFFLINE), "swings.npz", num_envs=None)
fit("iql", IQL(**OFFLINE), "minari:stored/swings-v0", num_envs=None)
fit("td3bc", TD3BC(**OFFLINE), "swings.npz", num_envs=None, eval_env=SWING)
fit("demonstrations", SAC(**REPLAY, demonstrations="swings.npz"), SWING)

recipe = Recipe(A2C(**ON), "CartPole-v1", Engine(frames=32, num_envs=2, eval_every=16, eval_episodes=2))
ranges = {"algorithm.lr": "1e-4..1e-2:log", "algorithm.activation": ["tanh", "relu"], "algorithm.rollout_steps": "2..4"}
search(recipe, out="search", ranges=ranges, trials=2, seeds=0, parallel=1, console=False)
search(recipe, out="tested-search", ranges=ranges, trials=2, seeds=2, parallel=1, console=False)
sweep(recipe, out="paper", seeds=2, parallel=1, console=False)
evaluate_baseline("random", "CartPole-v1", out="paper", engine=Engine(eval_episodes=2))
Path("expected.json").write_text(json.dumps(expected))
"""


if __name__ == "__main__":
    path = HERE / f"format-{FORMAT_VERSION}-features.zip"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in ("games.py", "goals.py", "simulators.py", "tasks.py"):
            shutil.copy(HERE.parent / name, name)
        Path("own.py").write_text(OWN)
        Path("script.py").write_text(SCRIPT)
        subprocess.run([sys.executable, "script.py"], check=True)
        with zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
            for file in sorted(Path().rglob("*")):
                if file.is_file() and file.name not in ("best.ckpt", ".lock") and file.suffix not in (".log", ".pyc"):
                    archive.write(file)
