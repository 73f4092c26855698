"""A user's own torchrl environment, which is stepped as it is."""

from collections.abc import Callable, Container
from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch
from torchrl import data
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from lightrl.envs.access import EnvRequest
from lightrl.envs.layers import all_layers_of
from lightrl.envs.simulators import Stated
from lightrl.envs.spaces import Spaces
from lightrl.envs.tensor_env import TensorEnv, copy_after_steps, first_tensor
from lightrl.errors import UsageError
from lightrl.runtime import notes

_BOOKKEEPING = ("step_count", "episode_reward", "is_init", "traj_count")  # from its transforms


def adapted(
    env: EnvBase, make: Callable[[], EnvBase], num_envs: int, seed: int, wanted: Container[str], stated: Stated
) -> TensorEnv:
    """One that is many in itself stays on tensors. `wanted` is as in `TorchRLEnv`."""
    is_one_by_one = any(isinstance(each, SerialEnv | ParallelEnv) for each in all_layers_of(env))
    if not env.batch_size or (is_one_by_one and env.device in (None, torch.device("cpu"))):
        return TorchRLSingles(env, make, num_envs, wanted)
    copy_after_steps(env)
    env.set_seed(seed)
    tensor = first_tensor(env.reset().select(*env.observation_keys))
    assert tensor is not None
    return TorchRLEnv(env, wanted, tensor.device, stated)


class TorchRLEnv(TensorEnv):
    def __init__(self, env: EnvBase, wanted: Container[str], device: torch.device, stated: Stated) -> None:
        """`wanted` has the keys that a trained policy reads, which for one of 0.1.0 include the bookkeeping."""
        if len(env.batch_size) != 1 or len(env.action_keys) != 1 or env.reward_key != "reward":
            raise UsageError("A torchrl environment needs at most one batch dimension, one action and one reward.")
        specs, action = dict(env.observation_spec[0].items()), env.full_action_spec[env.action_key][0]
        hidden = [key for key in specs if key in _BOOKKEEPING and key not in wanted]
        if 0 < len(hidden) < len(specs):
            notes.warn(
                "bookkeeping",
                f"torchrl's {', '.join(hidden)} are bookkeeping, and are kept from the agent. Rename one to show it.",
            )
            specs = {key: each for key, each in specs.items() if key not in hidden}
        self.has_one_key, self.is_one_hot = list(specs) == ["observation"], isinstance(action, data.OneHot)
        observation = _space_of(specs["observation"] if self.has_one_key else specs)
        action = _space_of(action.to_categorical_spec() if self.is_one_hot else action)
        super().__init__(env, Spaces(observation, action, on_device=True), device, stated)


class TorchRLSingles(TorchRLEnv):
    """Environments that torchrl steps one by one on the CPU. Their rows are collected as arrays."""

    is_kept = False

    def __init__(self, env: EnvBase, make: Callable[[], EnvBase], num_envs: int, wanted: Container[str]) -> None:
        self._transforms = list(env.transform.modules()) if isinstance(env, TransformedEnv) else []
        if not env.batch_size:
            spare = [env]
            env = SerialEnv(num_envs, lambda: spare.pop() if spare else make())
        super().__init__(env, wanted, torch.device("cpu"), Stated())
        self.spaces = replace(self.spaces, on_device=False)

    def layers(self) -> list[object]:
        return self._transforms

    def ask(self, request: EnvRequest) -> list[object]:
        singles = getattr(all_layers_of(self.env)[-1], "_envs", None)
        return request.apply([all_layers_of(each) for each in singles or [self.env]])

    def snapshot(self) -> None:
        return None  # what it wraps is out of sight, and may lose its state when pickled


def _space_of(spec: data.TensorSpec) -> gym.Space:
    if isinstance(spec, data.Composite | dict):
        return gym.spaces.Dict({key: _space_of(part) for key, part in spec.items()})
    shape = tuple(spec.shape)
    if isinstance(spec, data.Binary | data.OneHot | data.MultiOneHot):
        return gym.spaces.MultiBinary(shape)
    if isinstance(spec, data.MultiCategorical):
        return gym.spaces.MultiDiscrete(np.broadcast_to(spec.nvec.numpy(force=True), shape))
    if isinstance(spec, data.Categorical):
        return gym.spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else gym.spaces.Discrete(spec.n)
    if isinstance(spec, data.Bounded):
        low, high = spec.space.low.numpy(force=True), spec.space.high.numpy(force=True)
        return gym.spaces.Box(low, high, shape, low.dtype)
    if isinstance(spec, data.Unbounded) and spec.dtype == torch.uint8:
        return gym.spaces.Box(0, 255, shape, np.uint8)
    if isinstance(spec, data.Unbounded):
        return gym.spaces.Box(-np.inf, np.inf, shape)
    raise UsageError(f"A torchrl {type(spec).__name__} spec has no array form. Remove it with an ExcludeTransform.")
