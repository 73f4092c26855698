"""A plain function to minimise, named in any of the ways that an environment can be."""

from collections.abc import Callable
from functools import partial

from lightrl.envs.factory import Env, EnvSource
from lightrl.errors import UsageError


class Objective(Env):
    """`source` is the function, "module:name" or "file.py:name". It is given the point, and `arguments` by name."""

    @classmethod
    def of(cls, env: EnvSource) -> "Objective":
        if isinstance(env, cls):
            return env
        return cls(**env.settings) if isinstance(env, Env) else cls(env)

    @property
    def function(self) -> Callable[..., object]:
        if not callable(self.target):
            raise UsageError(f"With a start, env must be a function to minimise, not {self}. Leave start out.")
        return partial(self.target, **self.arguments)
