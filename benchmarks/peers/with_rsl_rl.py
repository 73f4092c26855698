"""rsl_rl's side, with its default PPO."""

import contextlib
import io

import torch
from log import Log
from pendulums import Pendulums
from rsl_rl.runners import OnPolicyRunner
from work import Work


def run(work: Work, seed: int, threads: int, log: Log) -> dict[str, float]:
    class Reporting(Pendulums):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps % work.rollout_steps == 0:
                log.collected(self.steps * self.num_envs)
            return super().step(action)

    def evaluate() -> float:
        env, policy = Pendulums(work.episodes, 10_000 + seed), runner.get_inference_policy()
        with torch.no_grad():
            return sum(env.step(policy(env.get_observations()))[1].mean().item() for _ in range(env.max_episode_length))

    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    model = {"class_name": "MLPModel", "hidden_dims": work.hidden, "activation": "elu", "obs_normalization": True}
    settings = {
        "algorithm": {"class_name": "PPO", "learning_rate": work.lr, "rnd_cfg": None, "symmetry_cfg": None},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": dict(model),
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "num_steps_per_env": work.rollout_steps,
        "save_interval": 10**9,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(Reporting(work.num_envs, seed), settings)
        runner.learn(work.frames // (work.num_envs * work.rollout_steps), init_at_random_ep_len=True)
    return log.conclude(evaluate)
