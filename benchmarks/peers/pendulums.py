"""Gymnasium's Pendulum on tensors, in rsl_rl's protocol."""

import torch
from tensordict import TensorDict


class Pendulums:
    num_actions, max_episode_length, device, cfg = 1, 200, "cpu", {}

    def __init__(self, num_envs: int, seed: int) -> None:
        self.num_envs, self.generator = num_envs, torch.Generator().manual_seed(seed)
        self.state, self.episode_length_buf = self.starts(), torch.zeros(num_envs, dtype=torch.long)

    def starts(self) -> torch.Tensor:
        return (2 * torch.rand(2, self.num_envs, generator=self.generator) - 1) * torch.tensor([[torch.pi], [1.0]])

    def get_observations(self) -> TensorDict:
        angle, spin = self.state
        return TensorDict(policy=torch.stack([angle.cos(), angle.sin(), spin], 1), batch_size=[self.num_envs])

    def step(self, action: torch.Tensor):
        (angle, spin), torque = self.state, 2 * action[:, 0].clamp(-1, 1)
        cost = ((angle + torch.pi) % (2 * torch.pi) - torch.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + (15 * angle.sin() + 3 * torque) * 0.05).clamp(-8, 8)
        over = self.episode_length_buf + 1 >= self.max_episode_length
        self.episode_length_buf = (self.episode_length_buf + 1) * ~over
        self.state = self.starts().where(over, torch.stack([angle + spin * 0.05, spin]))
        return self.get_observations(), -cost, over, {"time_outs": over}
