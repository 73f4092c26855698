"""The wrappers of an `Env`, each a class or a function with its arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium as gym

from lightrl.config import user_code
from lightrl.envs.batched import BatchedEnv
from lightrl.errors import UsageError

Wrappers: TypeAlias = Sequence[tuple[Callable[..., object], Mapping[str, object]]]
SETTING = "lightrl_wrappers"  # a name that no environment's own argument has


def loaded(wrapper: Any) -> Callable[..., object]:
    wrapper = user_code.load_named(wrapper) if user_code.is_name(wrapper) else wrapper
    if not callable(wrapper) or isinstance(wrapper, gym.Env):
        raise UsageError(f"A wrapper must be a class, a function, 'module:Class' or 'file.py:Class', got {wrapper!r}.")
    return wrapper


def name_of(wrapper: object) -> str:
    return getattr(wrapper, "__name__", None) or getattr(getattr(wrapper, "func", None), "__name__", repr(wrapper))


def wrapped(env: object, wrappers: Wrappers) -> Any:
    for wrapper, arguments in wrappers:
        name, is_vector = name_of(wrapper), isinstance(env, gym.vector.VectorEnv)
        if isinstance(env, BatchedEnv):
            raise UsageError(f"{name} cannot wrap a prepared Atari game. Wrap the raw one, such as ale_py:ALE/Pong-v5.")
        if isinstance(wrapper, type) and is_vector and issubclass(wrapper, gym.Wrapper):
            raise UsageError(f"{name} wraps one environment, and this is many. See gymnasium.wrappers.vector.")
        if isinstance(wrapper, type) and not is_vector and issubclass(wrapper, gym.vector.VectorWrapper):
            raise UsageError(f"{name} wraps a vector environment, and this is a single one. See gymnasium.wrappers.")
        try:
            inspect.signature(wrapper).bind(env, **arguments)
        except TypeError as error:
            raise UsageError(f"The wrapper {name} does not take these arguments: {error}.") from error
        env = wrapper(env, **arguments)
        if not hasattr(env, "step"):
            raise UsageError(f"The wrapper {name} must return an environment, and gave a {type(env).__name__}.")
    return env
