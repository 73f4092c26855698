"""Looking through an environment's wrappers."""

import copy
from typing import Any

import gymnasium as gym

_STRIDE = 0x9E3779B9  # between the seeds of one environment's spaces
_KEPT_MOMENTS = {"obs_rms": "normalize_observations", "return_rms": "normalize_rewards", "ret_rms": "normalize_rewards"}


def layers_of(env: object) -> list[Any]:
    """From the outermost wrapper to the environment itself."""
    found = [env]
    while isinstance(found[-1], gym.Wrapper | gym.vector.VectorWrapper):
        found.append(found[-1].env)
    return found


def with_functional(layers: list[Any]) -> list[Any]:
    """Followed by the FunctionalEnv that the last presents, if it is such."""
    functional = getattr(layers[-1], "__dict__", {}).get("functional")
    return [*layers, functional] if hasattr(functional, "to_gymnasium") else layers


def all_layers_of(env: object) -> list[Any]:
    """Also through the wrappers of other libraries, which keep what they wrap as `env` or `base_env`."""
    own = getattr(env, "__dict__", {})
    held = own | own.get("_modules", {})
    for name in ("env", "base_env", "_env", "aec_env"):
        if hasattr(held.get(name), "step"):
            return [env, *all_layers_of(held[name])]
    return [env]


def is_maniskill(layers: list[object]) -> bool:
    return any(kind.__module__.startswith("mani_skill") for layer in layers for kind in type(layer).__mro__)


def seed_spaces(env: object, seed: int) -> None:
    """`space.sample()` draws from the space's own generator, which `reset(seed=...)` leaves alone."""
    for layer in layers_of(env):
        own = getattr(layer, "__dict__", {})
        for kind in type(layer).__mro__:  # a space of the class would be shared with evaluation, and never saved
            spaces = {name: each for name, each in vars(kind).items() if isinstance(each, gym.Space)}
            own.update(copy.deepcopy({name: each for name, each in spaces.items() if name not in own}))
        for space in [each for each in own.values() if isinstance(each, gym.Space)]:
            seed += _STRIDE
            space.seed(seed)


def statistics_notices(layers: list[object]) -> list[str]:
    """One for each wrapper that keeps running moments."""
    notices = []
    for layer in layers:
        name, own = type(layer).__name__, getattr(layer, "__dict__", {})
        settings = [setting for attribute, setting in _KEPT_MOMENTS.items() if attribute in own]
        has_moments = any("RunningMean" in type(each).__name__ for each in own.values())
        if name.startswith("VecNorm") or has_moments:
            settings.append("normalize_observations")
        if settings:
            is_of_rewards = "normalize_rewards" in settings
            effect = "returns are reported as it scales them" if is_of_rewards else "a loaded policy lacks them"
            notices.append(
                f"The wrapper {name} keeps statistics inside each environment, so evaluation starts them afresh and "
                f"{effect}. Remove it, and set {settings[0]}=True in the algorithm."
            )
    return notices
