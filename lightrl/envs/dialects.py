"""The ways in which simulators that give tensors are reset and stepped, as one: Gymnasium's, in a known autoreset mode.

The conventions are those of Isaac Lab, mjlab, ManiSkill, MuJoCo Playground, Brax and rsl_rl.
"""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from lightrl.envs.layers import all_layers_of
from lightrl.errors import UsageError
from lightrl.runtime import notes

_MISSING = object()


def first_tensor(tree: Any) -> Tensor | None:
    if isinstance(tree, Tensor):
        return tree
    parts = tree.values() if hasattr(tree, "keys") else tree if isinstance(tree, tuple) else ()
    return next((each for each in map(first_tensor, parts) if each is not None), None)


class Dialect:
    """Attributes:
    mode: what a step does about the episodes that end.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, int(self._find(env, "num_envs"))
        self.mode = self._find_mode()
        self._has_stepped = False

    @staticmethod
    def _find(env: Any, name: str, default: Any = None) -> Any:
        found = (getattr(layer, name, _MISSING) for layer in all_layers_of(env))
        return next((each for each in found if each is not _MISSING), default)

    def find(self, name: str, default: Any = None) -> Any:
        """The attribute of the outermost layer that has it."""
        return self._find(self.env, name, default)

    def _setting(self, name: str) -> Any:
        cfg = self.find("cfg")
        return self.find(name, cfg.get(name) if isinstance(cfg, Mapping) else getattr(cfg, name, None))

    def _find_mode(self) -> AutoresetMode:
        if (resets := self._setting("auto_reset")) is not None:
            return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED
        if declared := self.find("autoreset_mode") or (self.find("metadata") or {}).get("autoreset_mode"):
            return AutoresetMode(declared)
        if self._is_maniskill:  # without its vector wrapper
            return AutoresetMode.DISABLED
        if isinstance(self.env, gym.vector.VectorEnv) and self.find("max_episode_length") is None:
            notes.warn(
                "autoreset",
                "The environment does not say when it resets, so Gymnasium's default is assumed: on the step after "
                'an episode\'s last. Set its metadata["autoreset_mode"].',
            )
            return AutoresetMode.NEXT_STEP
        return AutoresetMode.SAME_STEP

    @property
    def _is_maniskill(self) -> bool:
        kinds = (kind for layer in all_layers_of(self.env) for kind in type(layer).__mro__)
        return any(kind.__module__.startswith("mani_skill") for kind in kinds)

    def reset(self, seed: int, no_action: Any = None) -> tuple[Any, Mapping[str, Any], Tensor | None]:
        """The observation, the info, and the rows that could not be brought to the start of an episode, if any."""
        env = self.env
        if hasattr(env, "reset") and _takes(env.reset, "seed"):
            return *_with_info(env.reset(seed=seed)), None
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        if hasattr(env, "reset") or not self._has_stepped:
            return *_with_info(env.reset() if hasattr(env, "reset") else env.get_observations()), None
        # rsl_rl's protocol has no reset, but lets a trainer move each episode to its time limit.
        if (steps := self.find("episode_length_buf")) is not None:
            steps[:] = self.find("max_episode_length", 0)
        observation, _, terminated, truncated, info = self.step(no_action)
        return observation, info, ~(terminated | truncated)

    def reset_rows(self, done: Tensor) -> tuple[Any, Mapping[str, Any]] | None:
        """None if nothing was reset. Only a simulator that wants indices makes this read from the device."""
        is_stock = isinstance(
            getattr(self.env, "unwrapped", None), gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv
        )
        by_ids, by_option = _takes(self.env.reset, "env_ids", by_name=True), self._is_maniskill
        if (done.is_cpu or is_stock or by_ids or by_option) and not done.any():
            return None
        if by_ids:
            return _with_info(self.env.reset(env_ids=done.nonzero()[:, 0]))
        return _with_info(
            self.env.reset(options={"env_idx": done.nonzero()[:, 0]} if by_option else {"reset_mask": done})
        )

    def step(self, action: Any) -> tuple[Any, Tensor, Tensor, Tensor, Mapping[str, Any]]:
        """The reward and the flags are [N] copies. If both flags are set, termination wins."""
        self._has_stepped = True
        observation, reward, *flags, info = self.env.step(action)
        reward = self._one_each("reward", reward, torch.float32)
        if len(flags) == 2:
            terminated, truncated = (self._one_each("flags", each, torch.bool).to(reward.device) for each in flags)
        else:
            done, cut = self._one_each("done", flags[0], torch.bool), info.get("time_outs", info.get("truncation"))
            truncated = torch.zeros_like(done) if cut is None else done & self._one_each("time_outs", cut, torch.bool)
            terminated = done & ~truncated
        if self._is_finite_horizon:
            terminated = terminated | truncated
        if self.mode is AutoresetMode.NEXT_STEP and final_observation(info) is not None:
            self.mode = AutoresetMode.SAME_STEP
        return observation, reward, terminated, truncated & ~terminated, info

    @cached_property
    def _is_finite_horizon(self) -> bool:
        return bool(self._setting("is_finite_horizon"))

    def _one_each(self, name: str, values: Any, dtype: torch.dtype) -> Tensor:
        if (values := torch.as_tensor(values)).numel() != self.num_envs:
            raise UsageError(f"The {name} of {self.num_envs} environments has the shape {tuple(values.shape)}.")
        return values.detach().to(dtype, copy=True).reshape(self.num_envs)

    def spaces(self, observation: Any) -> tuple[gym.Space, gym.Space]:
        """Those of one environment. Where it has none of Gymnasium's, they follow from what it gives."""
        seen, action = (self.find(f"single_{name}_space") for name in ("observation", "action"))
        if not isinstance(seen, gym.Space) or hasattr(self.env, "get_observations"):
            seen = _space_of(observation)
        if isinstance(action, gym.Space):
            return seen, action
        if action is not None:
            low, high = (np.full(action.shape, bound, np.float32) for bound in (action.low, action.high))
            return seen, gym.spaces.Box(low, high)
        if (size := self.find("num_actions", self.find("action_size"))) is None:
            raise UsageError(
                f"{type(self.env).__name__} has neither a single_action_space nor num_actions. Give it one."
            )
        return seen, gym.spaces.Box(-np.inf, np.inf, (int(size),))


def final_observation(info: Mapping[str, Any]) -> Any:
    return info.get("final_obs", info.get("final_observation"))


def _with_info(start: Any) -> tuple[Any, Mapping[str, Any]]:
    return start if isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], Mapping) else (start, {})


def _takes(function: Any, name: str, *, by_name: bool = False) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or (not by_name and any(each.kind is each.VAR_KEYWORD for each in parameters.values()))


def _space_of(value: Any) -> gym.Space:
    if hasattr(value, "keys"):
        return gym.spaces.Dict({key: _space_of(part) for key, part in value.items()})
    shape = tuple(value.shape[1:])
    return (
        gym.spaces.Box(0, 255, shape, np.uint8)
        if value.dtype == torch.uint8
        else gym.spaces.Box(-np.inf, np.inf, shape)
    )
