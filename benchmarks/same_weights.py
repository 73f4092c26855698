"""A digest of the weights after a short seeded run of each method: `python benchmarks/same_weights.py`.

A change that only moves code must leave every line as it was. The digests belong to one processor and one torch.
"""

import hashlib
import tempfile
from pathlib import Path

import numpy as np

from lightrl import Engine, Env
from lightrl.algorithms import DDPG, IMPALA, METHODS, SAC, VAE, Evolution, OffPolicy

CORES = None, "lstm", "gru"


def logged_steps(folder: Path) -> Path:
    observations, actions, rewards = np.random.default_rng(0).uniform(-1, 1, (3, 200, 1))
    flags = {"terminals": np.arange(200) % 10 == 9, "timeouts": np.zeros(200, bool)}
    np.savez(folder / "steps.npz", observations=observations, actions=actions, rewards=rewards[:, 0], **flags)
    return folder / "steps.npz"


def digest(method: type, core: str | None, out: Path) -> str:
    pendulum = Env("Pendulum-v1", max_episode_steps=20)
    env = pendulum if issubclass(method, DDPG | SAC | Evolution) else "CartPole-v1"
    settings = {"hidden": (16,), "core": core, "core_size": 8}
    if issubclass(method, VAE):
        env, settings = np.random.default_rng(0).random((64, 8, 8)), {"hidden": (16,), "batch_size": 16}
    elif issubclass(method, Evolution):
        settings["population"] = 4
    elif issubclass(method, OffPolicy) and not method.capabilities.is_offline:
        settings |= {"batch_size": 32, "warmup_frames": 64, "updates_per_frame": 0.25, "prioritized": bool(core)}
    elif method is IMPALA:
        settings |= {"rollout_steps": 4, "batch_size": 32, "replay": "elite", "warmup_frames": 0}
    if method.capabilities.is_team:
        env = "mpe2.simple_speaker_listener_v4:parallel_env"
    elif method.capabilities.is_offline:
        env = logged_steps(out)
    algorithm = method(**settings)
    Engine(frames=512, workers=0, out=out / "run", eval_every=256, eval_episodes=2, console=False).fit(algorithm, env)
    weights = b"".join(parameter.numpy(force=True).tobytes() for parameter in algorithm.parameters())
    return hashlib.sha256(weights).hexdigest()[:12]


if __name__ == "__main__":
    for name, method in METHODS.items():
        with tempfile.TemporaryDirectory() as out:
            print(name, *(digest(method, core, Path(tempfile.mkdtemp(dir=out))) for core in CORES), flush=True)
