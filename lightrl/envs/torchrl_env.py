"""A torchrl environment presented as a Gymnasium vector environment."""

from collections.abc import Callable, Container
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, MultiOneHot, OneHot, Unbounded
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv, step_mdp

from lightrl.envs.access import EnvRequest
from lightrl.envs.batched import BatchedEnv, GymVector
from lightrl.envs.layers import all_layers_of
from lightrl.envs.simulators import Stated
from lightrl.envs.tensor_env import TensorEnv
from lightrl.errors import UsageError
from lightrl.runtime import notes

_BOOKKEEPING = ("step_count", "episode_reward", "is_init", "traj_count")  # from its transforms


def adapted(
    env: EnvBase, make: Callable[[], EnvBase], num_envs: int, seed: int, wanted: Container[str], stated: Stated
) -> BatchedEnv:
    """One that is many in itself stays on tensors. `wanted` is as in `TorchRLBatch`."""
    is_one_by_one = any(isinstance(each, SerialEnv | ParallelEnv) for each in all_layers_of(env))
    if not env.batch_size or (is_one_by_one and env.device in (None, torch.device("cpu"))):
        return TorchRLBatch(env, make, num_envs, wanted)
    return TensorEnv.of(_OnTensors(env, wanted), seed, stated)


class TorchRLBatch(GymVector):
    def __init__(self, env: EnvBase, make: Callable[[], EnvBase], num_envs: int, wanted: Container[str]) -> None:
        """`wanted` has the keys that a trained policy reads, which for one of 0.1.0 include the bookkeeping."""
        transform = getattr(env, "transform", None) if isinstance(env, TransformedEnv) else None
        self._transforms = [] if transform is None else list(transform.modules())
        if not env.batch_size:
            spare = [env]
            env = SerialEnv(num_envs, lambda: spare.pop() if spare else make())
        super().__init__(_AsGymnasium(env, wanted))

    def layers(self) -> list[Any]:
        return self._transforms

    def ask(self, request: EnvRequest) -> list[Any]:
        singles = getattr(all_layers_of(self.env)[-1], "_envs", None)
        return request.apply([all_layers_of(each) for each in singles or [self.env]])

    def snapshot(self) -> None:
        return None  # what it wraps is out of sight, and may lose its state when pickled


class _AsGymnasium(gym.vector.VectorEnv):
    def __init__(self, env: EnvBase, wanted: Container[str]) -> None:
        if len(env.batch_size) != 1 or len(env.action_keys) != 1 or env.reward_key != "reward":
            raise UsageError("A torchrl environment needs at most one batch dimension, one action and one reward.")
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        self._env = env
        self._now: Any = None
        self.num_envs = env.batch_size[0]
        observation_spec = env.observation_spec[0]
        keys = list(observation_spec.keys())
        if (hidden := [key for key in keys if key in _BOOKKEEPING and key not in wanted]) and len(hidden) < len(keys):
            notes.warn(
                "bookkeeping",
                f"torchrl's {', '.join(hidden)} are bookkeeping, and are kept from the agent. Rename one to show it.",
            )
            observation_spec = observation_spec.clone()
            for key in hidden:
                del observation_spec[key]
        self._key = "observation" if list(observation_spec.keys()) == ["observation"] else None
        self._observation_spec = observation_spec[self._key] if self._key else observation_spec
        self._action_spec = env.full_action_spec[env.action_key]
        self.single_observation_space = _space_of(self._observation_spec)
        action_spec = self._action_spec[0]
        self._one_hot = isinstance(action_spec, OneHot)
        self.single_action_space = _space_of(action_spec.to_categorical_spec() if self._one_hot else action_spec)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._env.set_seed(seed)
        if options:
            rows = torch.as_tensor(options["reset_mask"], device=self._env.device)[:, None]
            self._now = self._env.reset(self._now.set("_reset", rows)).exclude("_reset")
        else:
            self._now = self._env.reset()
        return self._observe(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        action = torch.as_tensor(actions, device=self._action_spec.device)
        if self._one_hot:
            action = self._action_spec.to_categorical_spec().to_one_hot(action)
        after = self._advance(self._now.set(self._env.action_key, action.to(self._action_spec.dtype)))
        reward, done, terminated = (self._give(after[key]).reshape(-1) for key in ("reward", "done", "terminated"))
        info = {key: self._give(each) for key, each in after.items() if isinstance(each, torch.Tensor)}
        return self._observe(), reward, terminated, done & ~terminated, info

    def _advance(self, now: TensorDictBase) -> TensorDictBase:
        """Returns what the step led to."""
        result = self._env.step(now)
        self._now = step_mdp(result)
        return result["next"]

    def _give(self, tensor: torch.Tensor) -> Any:
        return tensor.numpy(force=True)

    def close_extras(self, **kwargs: Any) -> None:
        self._env.close(raise_if_closed=False)

    def _observe(self) -> Any:
        return self._leaves(self._now[self._key] if self._key else self._now, self._observation_spec)

    def _leaves(self, value: Any, spec: Any) -> Any:
        if isinstance(spec, Composite):
            return {key: self._leaves(value[key], part) for key, part in spec.items()}
        return self._give(value)


class _OnTensors(_AsGymnasium):
    @property
    def auto_reset(self) -> bool:
        """As torchrl's wrappers of Isaac Lab and mjlab have it with `native_autoreset=True`."""
        return vars(self._env).get("_torchrl_native_autoreset", False)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(actions)
        extras = getattr(all_layers_of(self._env)[-1], "extras", None)  # which torchrl's wrappers leave behind
        if isinstance(extras, dict):
            info["log"] = extras.get("log")
        return observation, reward, terminated, truncated, info

    def _advance(self, now: TensorDictBase) -> TensorDictBase:
        if not self.auto_reset:
            return super()._advance(now)
        result, self._now = self._env.step_and_maybe_reset(now)
        return result["next"]

    def _give(self, tensor: torch.Tensor) -> Any:
        return tensor


def _space_of(spec: Any) -> gym.Space:
    if isinstance(spec, Composite):
        return gym.spaces.Dict({key: _space_of(part) for key, part in spec.items()})
    shape = tuple(spec.shape)
    if isinstance(spec, Binary | OneHot | MultiOneHot):
        return gym.spaces.MultiBinary(shape)
    if isinstance(spec, MultiCategorical):
        return gym.spaces.MultiDiscrete(np.broadcast_to(spec.nvec.numpy(force=True), shape))
    if isinstance(spec, Categorical):
        return gym.spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else gym.spaces.Discrete(spec.n)
    if isinstance(spec, Bounded):
        low, high = spec.space.low.numpy(force=True), spec.space.high.numpy(force=True)
        return gym.spaces.Box(low, high, shape, low.dtype)
    if isinstance(spec, Unbounded):
        return (
            gym.spaces.Box(0, 255, shape, np.uint8)
            if spec.dtype == torch.uint8
            else gym.spaces.Box(-np.inf, np.inf, shape)
        )
    raise UsageError(f"A torchrl {type(spec).__name__} spec has no array form. Remove it with an ExcludeTransform.")
