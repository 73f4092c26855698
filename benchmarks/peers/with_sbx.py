"""SBX's side: Stable-Baselines3's interface on JAX, which chooses its own threads."""

import numpy as np
import with_sb3
from log import Log
from sbx import DQN, PPO, SAC, TD3
from stable_baselines3.common.noise import NormalActionNoise
from work import BUFFER_SIZE, PPO_EPOCHS, Work


def make(work: Work, seed: int):
    envs = with_sb3.make_envs(work, work.num_envs, seed)
    if work.is_race:
        return {"ppo": PPO, "dqn": DQN, "sac": SAC}[work.method]("MlpPolicy", envs, seed=seed)
    network = {"net_arch": list(work.hidden)}
    shared = {"learning_rate": work.lr, "batch_size": work.batch_size, "policy_kwargs": network, "seed": seed}
    if work.method == "ppo":
        return PPO("MlpPolicy", envs, n_steps=work.rollout_steps, n_epochs=PPO_EPOCHS, ent_coef=0.01, **shared)
    updates = int(work.rollout_steps * work.num_envs * work.updates_per_frame)
    shared |= {"train_freq": work.rollout_steps, "gradient_steps": updates}
    shared |= {"learning_starts": work.warmup_frames, "buffer_size": BUFFER_SIZE}
    if work.method == "sac":
        return SAC("MlpPolicy", envs, **shared)
    if work.method == "td3":
        centre = np.zeros(envs.action_space.shape)
        return TD3("MlpPolicy", envs, action_noise=NormalActionNoise(centre, centre + 0.1), **shared)
    shared |= {"target_update_interval": int(work.target_every / work.updates_per_frame), "exploration_fraction": 0.2}
    return DQN("MlpPolicy", envs, **shared)


def run(work: Work, seed: int, threads: int, log: Log) -> dict[str, float]:
    return with_sb3.run(work, seed, threads, log, make)
