"""Masks from an environment's method `action_masks()`, which is sb3-contrib's convention."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from lightrl.envs.actions import MASK_KEY
from lightrl.envs.layers import layers_of

MASK_METHOD = "action_masks"


def mask_method(layers: Sequence[Any]) -> Callable[[], Any] | None:
    """That of the outermost layer that has one."""
    return next(filter(callable, (getattr(layer, MASK_METHOD, None) for layer in layers)), None)


def method_of_all(layers: Sequence[Any]) -> Callable[[], Any] | None:
    """For all rows of a vector environment, whether it or each of its members has the method."""
    if (own := mask_method(layers)) is not None:
        return own
    base = layers[-1]
    is_stock = isinstance(base, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    return partial(base.call, MASK_METHOD) if is_stock and all(base.call("has_wrapper_attr", MASK_METHOD)) else None


def as_mask(given: Any) -> Any:
    """A list may hold an array for each part of the action, and they may differ in length."""
    return np.concatenate(given) if isinstance(given, list) and np.ndim(given[0]) else given


class MaskInInfo(gym.Wrapper):
    """Puts the method's mask in `info`, unless that has one of its own."""

    def reset(self, **kwargs: Any) -> Any:
        start: Any = self.env.reset(**kwargs)
        if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], dict)):
            return start  # the boundary refuses it
        return start[0], self._with_mask(start[1])

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            info = self._with_mask(info)
        elif not terminated:
            with suppress(Exception):  # sb3-contrib never asks after an end, so the method may not expect it
                info = self._with_mask(info)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return {MASK_KEY: as_mask(self.env.get_wrapper_attr(MASK_METHOD)()), **info}


def with_masks_in_info(envs: Sequence[gym.Env]) -> list[gym.Env]:
    return [env if any(isinstance(each, MaskInInfo) for each in layers_of(env)) else MaskInInfo(env) for env in envs]
