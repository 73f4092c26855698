"""A torchrl environment presented as a Gymnasium vector environment."""

from collections.abc import Callable, Container
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, MultiOneHot, OneHot, Unbounded
from torchrl.envs import EnvBase, SerialEnv, TransformedEnv, step_mdp

from lightrl.envs.batched import GymVector
from lightrl.errors import UsageError
from lightrl.runtime import notes

_BOOKKEEPING = ("step_count", "episode_reward", "is_init", "traj_count")  # from its transforms


class TorchRLBatch(GymVector):
    def __init__(self, env: EnvBase, make: Callable[[], EnvBase], num_envs: int, wanted: Container[str]) -> None:
        """`wanted` has the keys that a trained policy reads, which for one of 0.1.0 include the bookkeeping."""
        transform = getattr(env, "transform", None) if isinstance(env, TransformedEnv) else None
        self._transforms = [] if transform is None else list(transform.modules())
        if not env.batch_size:
            spare = [env]
            env = SerialEnv(num_envs, lambda: spare.pop() if spare else make())
        if len(env.batch_size) != 1 or len(env.action_keys) != 1 or env.reward_key != "reward":
            raise UsageError("A torchrl environment needs at most one batch dimension, one action and one reward.")
        super().__init__(_AsGymnasium(env, [key for key in _BOOKKEEPING if key not in wanted]))

    def layers(self) -> list[Any]:
        return self._transforms

    def snapshot(self) -> None:
        return None  # what it wraps is out of sight, and may lose its state when pickled


class _AsGymnasium(gym.vector.VectorEnv):
    def __init__(self, env: EnvBase, hidden: list[str]) -> None:
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        self._env = env
        self._now: Any = None
        self.num_envs = env.batch_size[0]
        observation_spec = env.observation_spec[0]
        keys = list(observation_spec.keys())
        if (hidden := [key for key in keys if key in hidden]) and len(hidden) < len(keys):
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

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        action = torch.as_tensor(actions, device=self._action_spec.device)
        if self._one_hot:
            action = self._action_spec.to_categorical_spec().to_one_hot(action)
        result = self._env.step(self._now.set(self._env.action_key, action.to(self._action_spec.dtype)))
        self._now = step_mdp(result)
        reward, done, terminated = (
            result["next", key].numpy(force=True).reshape(self.num_envs) for key in ("reward", "done", "terminated")
        )
        return self._observe(), reward, terminated, done & ~terminated, {}

    def close_extras(self, **kwargs: Any) -> None:
        self._env.close(raise_if_closed=False)

    def _observe(self) -> Any:
        return _arrays(self._now[self._key] if self._key else self._now, self._observation_spec)


def _arrays(value: Any, spec: Any) -> Any:
    if isinstance(spec, Composite):
        return {key: _arrays(value[key], part) for key, part in spec.items()}
    return value.numpy(force=True)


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
