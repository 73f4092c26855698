"""One torch Pendulum behind a mock of each simulator's convention. Each overwrites its buffers, as the real ones do."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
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


class Choosing(SameStep):
    """Its action is a gear, counted from 1, and a push. One of the gears is out of use at each step."""

    single_action_space = Dict(gear=Discrete(3, start=1), push=ACTION)

    def action_masks(self):
        return torch.arange(3) != self.episode_length_buf[:, None] % 3

    def step(self, action):
        return super().step(action["push"] * (action["gear"][:, None] - 1) / 2)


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


class RslRl2(RslRl):
    """Before version 3, the observation was a lone tensor, and the extras had the critic's."""

    def get_observations(self):
        return self.obs, {"observations": {"policy": self.obs, "critic": self.angle[:, None]}}

    def step(self, action):
        (observation, groups), reward, done, extras = super().step(action)
        return observation, reward, done.long(), extras | groups


class Genesis(RslRl2):
    def reset(self):
        return self.obs, None


class LeggedGym(RslRl):
    def get_observations(self):
        return self.obs

    def get_privileged_observations(self):
        return self.angle[:, None]

    def reset(self):
        return self.obs, self.get_privileged_observations()

    def step(self, action):
        observation, *others = super().step(action)
        return observation, self.get_privileged_observations(), *others


class Unprivileged(LeggedGym):
    def get_privileged_observations(self):
        return None


class LeggedFork(LeggedGym):
    """It has a history before the reward, and the rows that were reset after the extras."""

    def reset(self):
        pass

    def step(self, action):
        observation, privileged, *others = super().step(action)
        return observation, privileged, observation.repeat(1, 2), *others, self.over.nonzero()


class Paired(RslRl):
    def get_observations(self):
        return self.obs, torch.stack([self.angle, self.spin], 1)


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


class Overwriting(TorchRL):
    """It gives its own buffers, which its next step or reset writes into."""

    def _reset(self, tensordict):
        return super()._reset(tensordict).set("observation", self.physics.obs)

    def _step(self, tensordict):
        physics = self.physics
        buffers = {"observation": physics.obs, "reward": physics.reward[:, None], "done": physics.over[:, None]}
        return super()._step(tensordict).update(buffers)


class Blanking(TorchRL):
    """As Isaac Lab's wrapper: it resets within the step, and gives NaN for what the episode reached."""

    def _reset(self, tensordict):
        if tensordict is None or "_reset" not in tensordict:
            return super()._reset(tensordict)
        return TensorDict(observation=self.physics.obs.clone(), batch_size=self.batch_size)

    def _step(self, tensordict):
        after = super()._step(tensordict)
        self.physics.restart(self.physics.over)
        return after.set("observation", after["observation"].masked_fill(after["done"], torch.nan))


class Native(TorchRL):
    """As torchrl's own wrappers with `native_autoreset=True`."""

    def __init__(self, num_envs=4, device="cpu", limit=200):
        super().__init__(num_envs, device, limit)
        self._torchrl_native_autoreset = True

    def _step(self, tensordict):
        return super()._step(tensordict).set("observation", self.physics.restart(self.physics.over).clone())


PRIVILEGED = [RslRl2, Genesis, LeggedGym, LeggedFork, Paired]
LOSING = [IsaacLab, RslRl, Unprivileged, *PRIVILEGED, Blanking, Native]  # their last observations
DIALECTS = [SameStep, ManiSkill, OnRequest, NextStep, Mjlab, TorchRL, Overwriting, *LOSING]


class Ground(gym.vector.VectorEnv):
    """A row earns its number in each episode. It gains a level with a whole episode, and loses one if that is cut."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space, length = Box(0, 99, (2,)), ACTION, 12

    def __init__(self, num_envs):
        self.num_envs, self.is_closed, self.bonus = num_envs, False, 0.0
        self.steps, self.levels = torch.zeros(num_envs, dtype=torch.long), torch.full((num_envs,), 20)

    def observe(self):
        return torch.stack([self.steps, self.levels], 1) + torch.rand(self.num_envs, 2)

    def reset(self, *, seed=None, options=None):
        self.levels -= (self.steps > 0).long()
        self.steps.zero_()
        return self.observe(), {}

    def step(self, action):
        assert not self.is_closed
        self.steps += 1
        over = self.steps >= self.length
        self.levels += over
        self.steps *= ~over
        reward = over * (torch.arange(self.num_envs) + self.bonus)
        return self.observe(), reward, over & False, over, {"cost": self.bonus}

    def close(self):
        self.is_closed = True


class Terrain(Ground):
    """The same with the count of steps that Isaac Lab has."""

    max_episode_length = Ground.length

    @property
    def episode_length_buf(self):
        return self.steps


class Lure(gym.vector.VectorEnv):
    """As ManiSkill: it pays more the nearer the goal is, and stops on success. Too far the other way is a failure."""

    __module__ = "mani_skill.envs"
    auto_reset, single_observation_space, single_action_space = True, Box(-2, 2, (1,)), ACTION

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.place, self.steps = torch.zeros(2, self.num_envs)
        return self.place[:, None], {}

    def step(self, action):
        place, steps = self.place + 0.25 * action[:, 0], self.steps + 1
        last = {"success": place > 0.9, "fail": place < -0.9}
        terminated, truncated = last["success"] | last["fail"], steps >= 20
        self.place, self.steps = (each * ~(terminated | truncated) for each in (place, steps))
        info = {"final_observation": place[:, None], "final_info": last}
        return self.place[:, None], (1 + place) / 2, terminated, truncated, info
