"""One torch Pendulum behind a mock of each simulator's dialect. Each overwrites its buffers, as the real ones do."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

OBSERVATION, ACTION = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (1,))


class Pendulums:
    """Gymnasium's equations. A start depends only on the seed, the row and the count of its episodes."""

    def __init__(self, num_envs=4, device="cpu", limit=200):
        self.num_envs, self.device, self.max_episode_length, self.gravity = num_envs, device, limit, 10.0
        self.angle, self.spin, self.reward, self.episodes, self.cost = torch.zeros(5, num_envs, device=device).unbind()
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.obs = torch.zeros(num_envs, 3, device=device)
        self.never, self.over = torch.zeros(2, num_envs, dtype=torch.bool, device=device).unbind()
        self.reseed(0)

    def reseed(self, seed):
        self.phase = (seed % 1000 + torch.arange(self.num_envs, device=self.device)) * 2.399
        self.episodes.zero_()
        return self.restart(~self.never)

    def restart(self, rows):
        self.episodes += rows
        self.angle.copy_(((self.phase + 1.7 * self.episodes) % (2 * np.pi)).where(rows, self.angle))
        self.spin.copy_((7 * self.phase + self.episodes).sin().where(rows, self.spin))
        self.episode_length_buf *= ~rows
        return self.observe()

    def observe(self):
        return self.obs.copy_(torch.stack([self.angle.cos(), self.angle.sin(), self.spin], 1))

    def move(self, action):
        torque = 2 * action[:, 0].clamp(-1, 1)
        lean = (self.angle + np.pi) % (2 * np.pi) - np.pi
        self.reward.copy_(-(lean**2 + 0.1 * self.spin**2 + 0.001 * torque**2))
        self.cost.copy_(torque.abs())
        self.spin.copy_((self.spin + (1.5 * self.gravity * self.angle.sin() + 3 * torque) * 0.05).clamp(-8, 8))
        self.angle += self.spin * 0.05
        self.episode_length_buf += 1
        self.over.copy_(self.episode_length_buf >= self.max_episode_length)
        return self.observe()


class SameStep(Pendulums, gym.vector.VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space, final_key = OBSERVATION, ACTION, "final_obs"

    def reset(self, *, seed=None, options=None):
        return self.restart(options["reset_mask"]) if options else self.reseed(seed), {}

    def step(self, action):
        final = self.move(action).clone()
        info = {self.final_key: final, "cost": self.cost, "final_info": {"success": final[:, 0] > 0}}
        return self.restart(self.over), self.reward, self.never, self.over, info


class ManiSkill(SameStep):
    metadata, auto_reset, final_key = {}, True, "final_observation"


class OnRequest(SameStep):
    metadata = {"autoreset_mode": AutoresetMode.DISABLED}

    def step(self, action):
        return self.move(action), self.reward, self.never, self.over, {"cost": self.cost}


class NextStep(SameStep):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def step(self, action):
        ended = self.episode_length_buf >= self.max_episode_length
        self.move(action)
        return self.restart(ended), self.reward * ~ended, self.never, self.over & ~ended, {"cost": self.cost}


class IsaacLab(Pendulums, gym.Env):
    """It keeps its final observations to itself."""

    single_observation_space, single_action_space = Dict(policy=OBSERVATION), Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        return {"policy": self.reseed(seed)}, {}

    def step(self, action):
        self.move(action)
        return {"policy": self.restart(self.over)}, self.reward, self.never, self.over, {"cost": self.cost}


class Mjlab(Pendulums):
    cfg = SimpleNamespace(auto_reset=False, is_finite_horizon=False)
    single_action_space = SimpleNamespace(shape=(1,), low=-np.inf, high=np.inf)

    def reset(self, *, seed=None, env_ids=None, options=None):
        rows = None if env_ids is None else self.never.index_fill(0, env_ids, True)
        return {"actor": self.reseed(seed) if rows is None else self.restart(rows)}, {}

    def step(self, action):
        return {"actor": self.move(action)}, self.reward, self.never, self.over, {"cost": self.cost}


class RslRl(Pendulums):
    num_actions, cfg = 1, {}

    def seed(self, seed):
        self.reseed(seed)

    def get_observations(self):
        return TensorDict(policy=self.obs, batch_size=[self.num_envs])

    def step(self, action):
        self.move(action)
        self.restart(self.over)
        return self.get_observations(), self.reward, self.over.float(), {"time_outs": self.over, "cost": self.cost}


class TorchRL(EnvBase):
    def __init__(self, num_envs=4, device="cpu", limit=200):
        super().__init__(batch_size=[num_envs], device=device)
        self.physics = Pendulums(num_envs, device, limit)
        self.observation_spec = Composite(observation=Unbounded((num_envs, 3), device=device), shape=[num_envs])
        self.action_spec = Bounded(-1, 1, (num_envs, 1), device=device)

    def _set_seed(self, seed):
        self.first_seed = seed

    def _reset(self, tensordict):
        whole = tensordict is None or "_reset" not in tensordict
        seen = self.physics.reseed(self.first_seed) if whole else self.physics.restart(tensordict["_reset"][:, 0])
        return TensorDict(observation=seen.clone(), batch_size=self.batch_size)

    def _step(self, tensordict):
        seen, physics = self.physics.move(tensordict["action"]), self.physics
        flags = {"reward": physics.reward, "done": physics.over, "terminated": physics.never}
        columns = {key: each[:, None].clone() for key, each in flags.items()}
        return TensorDict(observation=seen.clone(), cost=physics.cost, **columns, batch_size=self.batch_size)


DIALECTS = [SameStep, ManiSkill, OnRequest, NextStep, IsaacLab, Mjlab, RslRl, TorchRL]
