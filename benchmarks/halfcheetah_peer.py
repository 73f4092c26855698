"""Stable-Baselines3's TD3 or SAC on HalfCheetah-v5, with the settings of lightrl's MuJoCo recipes.

python benchmarks/halfcheetah_peer.py sac --seed 0
"""

import argparse
import json
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise

ENV = "HalfCheetah-v5"


def train(method: str, seed: int, frames: int) -> dict[str, object]:
    shared = {"learning_starts": 10_000, "batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}, "seed": seed}
    if method == "td3":
        noise = NormalActionNoise(np.zeros(6), np.full(6, 0.1))
        model = TD3("MlpPolicy", ENV, learning_rate=1e-3, action_noise=noise, **shared)
    else:
        model = SAC("MlpPolicy", ENV, learning_rate=3e-4, **shared)
    started = time.perf_counter()
    model.learn(frames)
    seconds = time.perf_counter() - started
    env = Monitor(gym.make(ENV))
    env.reset(seed=10_000 + seed)
    mean, _ = evaluate_policy(model, env, n_eval_episodes=20, deterministic=True)
    return {"method": method, "seed": seed, "frames": frames, "return_mean": float(mean), "seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["td3", "sac"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--frames", type=int, default=50_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(json.dumps(train(args.method, args.seed, args.frames)))
