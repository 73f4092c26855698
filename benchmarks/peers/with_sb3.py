"""Stable-Baselines3's side, and sb3-contrib's for recurrent PPO."""

import numpy as np
import torch
from log import Log
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from work import BUFFER_SIZE, CORE_SIZE, PPO_EPOCHS, Work


def make_envs(work: Work, count: int, seed: int):
    if work.method != "ddqn":
        return make_vec_env(work.env, count, seed)
    import ale_py  # noqa: F401 (it registers the games)

    return VecFrameStack(make_atari_env(f"{work.env}NoFrameskip-v4", count, seed), 4)


def make(work: Work, seed: int):
    envs = make_envs(work, work.num_envs, seed)
    if work.is_race:
        return {"ppo": PPO, "dqn": DQN, "sac": SAC}[work.method]("MlpPolicy", envs, seed=seed)
    network = {"net_arch": list(work.hidden)}
    shared = {"learning_rate": work.lr, "batch_size": work.batch_size, "policy_kwargs": network, "seed": seed}
    if work.method in ("ppo", "lstm"):
        shared |= {"n_steps": work.rollout_steps, "n_epochs": PPO_EPOCHS, "ent_coef": 0.01}
        if work.method == "ppo":
            return PPO("MlpPolicy", envs, **shared)
        from sb3_contrib import RecurrentPPO

        network |= {"lstm_hidden_size": CORE_SIZE, "shared_lstm": True, "enable_critic_lstm": False}
        return RecurrentPPO("MlpLstmPolicy", VecNormalize(envs, norm_obs=False), **shared)
    updates = int(work.rollout_steps * work.num_envs * work.updates_per_frame)
    shared |= {"train_freq": work.rollout_steps, "gradient_steps": updates}
    shared |= {"learning_starts": work.warmup_frames, "buffer_size": BUFFER_SIZE}
    if work.method == "sac":
        return SAC("MlpPolicy", envs, **shared)
    if work.method == "td3":
        centre = np.zeros(envs.action_space.shape)
        return TD3("MlpPolicy", envs, action_noise=NormalActionNoise(centre, centre + 0.1), **shared)
    shared |= {"target_update_interval": int(work.target_every / work.updates_per_frame), "exploration_fraction": 0.2}
    if work.method == "dqn":
        return DQN("MlpPolicy", envs, **shared)
    model = DQN("CnnPolicy", envs, **shared)
    # It has no double target. This leaves its maximum only the value of the online network's choice.
    model.q_net_target.register_forward_hook(lambda _, given, q: q.gather(1, model.q_net(*given).argmax(1, True)))
    return model


def run(work: Work, seed: int, threads: int, log: Log, make=make) -> dict[str, float]:
    class Reporting(BaseCallback):
        is_over = False

        def _on_step(self) -> bool:
            for info in self.locals["infos"]:
                if "episode" in info:
                    log.episode(info["episode"]["r"])
            return not self.is_over

        def _on_rollout_start(self) -> None:
            self.is_over = log.race_is_over(model.num_timesteps, evaluate)

        def _on_rollout_end(self) -> None:
            log.collected(model.num_timesteps)

    def evaluate() -> float:
        return float(evaluate_policy(model, make_envs(work, work.episodes, 10_000 + seed), work.episodes)[0])

    torch.set_num_threads(threads)
    model = make(work, seed)
    model.learn(work.frames, Reporting())
    if work.method == "ddqn":
        arrays = [each for each in vars(model.replay_buffer).values() if isinstance(each, np.ndarray)]
        log.figures["replay_megabytes"] = sum(each.nbytes for each in arrays) / 1e6
    return log.conclude(evaluate)
