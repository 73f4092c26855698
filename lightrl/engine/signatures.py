"""Finding a setting's type from its dotted name."""

import inspect
from contextlib import suppress
from typing import Any

from gymnasium.envs.registration import EnvSpec

from lightrl.config.configurable import Configurable
from lightrl.config.setting_types import ANYTHING, SettingType, type_of_parameter
from lightrl.envs.factory import Env


def type_in(recipe: object, key: str) -> SettingType:
    """`key` is as in `--set`."""
    part, _, name = key.partition(".")
    return type_of(getattr(recipe, part, None), name)


def type_of(owner: object, name: str) -> SettingType:
    """A name that is not found may take anything: refusing it is for its owner."""
    if not isinstance(owner, Configurable):
        return ANYTHING
    if "." in name:
        outer, _, inner = name.partition(".")
        return type_of(owner.settings.get(outer), inner)
    with suppress(TypeError, ValueError):  # it cannot be found, or shows no signature
        maker: Any = owner.target if isinstance(owner, Env) and name != "source" else type(owner)
        registered = {}
        if isinstance(maker, EnvSpec):
            if name == "max_episode_steps":
                return SettingType(whole=True)
            maker, registered = maker.entry_point, maker.kwargs
        parameter = inspect.signature(maker).parameters.get(name)
        annotation, default = (parameter.annotation, parameter.default) if parameter else (None, None)
        return type_of_parameter(annotation, registered.get(name, default))
    return ANYTHING
