"""What a search may try for each setting: the user's ranges, and the default ones of each family of methods."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from lightrl.algorithms import BC, CEM, CMAES, PPO, PQN, VAE, CrossQ, Offline, OnPolicy, OpenAIES, QLearning
from lightrl.algorithms import QActorCritic as ActorCritic
from lightrl.config.schedules import Linear
from lightrl.config.setting_types import SettingType, parse_number
from lightrl.errors import UsageError
from lightrl.experiments.sweeps import listed
from lightrl.recipe import Recipe

_LARGEST = 2**62  # Optuna draws whole numbers in 64 bits
_LR = (5e-5, 1e-4, 2e-4, 3e-4, 5e-4, 1e-3, 2e-3, 3e-3, 5e-3)
_PLAYING = {"lr": _LR, "gamma": (0.9, 0.95, 0.98, 0.99, 0.995, 0.999)}
_EPSILON = {"exploration.epsilon.end": (0.01, 0.02, 0.05, 0.1, 0.2), "exploration.epsilon.until": (0.05, 0.1, 0.2, 0.5)}
_ENTROPY = {"entropy_cost": (0.0, 1e-4, 1e-3, 3e-3, 0.01, 0.03)}
_BATCHES = {"batch_size": (64, 128, 256, 512)}
_CRITICS = _PLAYING | _BATCHES | {"n_step": (1, 2, 3, 5), "temperature": (0.01, 0.03, 0.1, 0.3, 1.0)}
_POPULATION = {"population": (8, 16, 32, 64, 128)}
_EPOCHS = {"rollout_steps": (32, 64, 128, 256, 512), "epochs": (3, 5, 10, 20), "clip": (0.1, 0.2, 0.3, 0.4)}
_REPLAY = {"n_step": (1, 2, 3, 5, 10), "target_every": (10, 30, 100, 300, 1000), "batch_size": (32, 64, 128, 256)}
_DEFAULTS: dict[Any, dict[str, tuple[float, ...]]] = {  # a method has those of the first family that it belongs to
    PPO: _PLAYING | _ENTROPY | _BATCHES | _EPOCHS | {"gae_lambda": (0.8, 0.9, 0.95, 0.98, 0.99)},
    PQN: _PLAYING | _EPSILON | {"rollout_steps": (8, 16, 32, 64, 128), "q_lambda": (0.5, 0.65, 0.8, 0.9, 0.95)},
    OnPolicy: _PLAYING | _ENTROPY | {"rollout_steps": (8, 16, 32, 64, 128), "value_cost": (0.1, 0.25, 0.5, 1.0)},
    BC | VAE: {"lr": _LR, **_BATCHES},
    Offline: _PLAYING | _BATCHES | {"expectile": (0.6, 0.7, 0.8, 0.9), "value_weight": (0.5, 1.0, 2.5, 5.0)},
    QLearning: _PLAYING | _EPSILON | _REPLAY | {"updates_per_frame": (0.0625, 0.125, 0.25, 0.5)},
    CrossQ: _CRITICS,
    ActorCritic: _CRITICS | {"tau": (0.002, 0.005, 0.01, 0.02, 0.05), "exploration_noise": (0.05, 0.1, 0.2, 0.3, 0.5)},
    OpenAIES: _POPULATION | {"sigma": (0.02, 0.05, 0.1, 0.2, 0.5), "lr": (0.01, 0.03, 0.1, 0.3)},
    CMAES | CEM: _POPULATION | {"sigma": (0.05, 0.1, 0.2, 0.5, 1.0, 2.0)},
    object: _PLAYING,
}


class Ladder(tuple[float, ...]):
    """Numbers in their order, so that a search can tell which are alike."""


def default_ranges(base: Recipe) -> dict[str, Ladder]:
    """Only values that go with the recipe's other settings. A schedule keeps its shape, and its start is searched."""
    algorithm, found = base.algorithm, {}
    for name, values in next(each for kind, each in _DEFAULTS.items() if isinstance(algorithm, kind)).items():
        if name == "lr" and isinstance(algorithm, QLearning) and algorithm.critic_lr is not None:
            name = "critic_lr"
        now = algorithm.settings.get(name)
        key, allowed = f"algorithm.{name}.start" if isinstance(now, Linear) else f"algorithm.{name}", []
        is_set_elsewhere = name == "population" and base.engine.num_envs is not None
        for value in () if is_set_elsewhere or (callable(now) and not isinstance(now, Linear)) else values:
            with suppress(UsageError):
                base.override({key: value})
                allowed.append(value)
        found[key] = Ladder(allowed)
    return {key: values for key, values in found.items() if len(values) > 1}


class Range:
    """Optuna stores only simple values, so it picks among choices by their text or their place."""

    def __init__(self, key: str, given: str | Iterable[object], takes: SettingType) -> None:
        from optuna import distributions as kinds

        self.choices: dict[Any, Any]
        if isinstance(given, str):
            low, high, log = _read_range(key, given, takes)
            kind = kinds.IntDistribution if isinstance(low, int) else kinds.FloatDistribution
            self.choices, self.extremes, self.distribution = {}, [low, high], kind(low, high, log=log)
            return
        if isinstance(given, Ladder):
            self.choices, self.extremes = dict(enumerate(given)), []
            self.distribution = kinds.IntDistribution(0, len(given) - 1)
            return
        self.choices = {repr(each): each for each in listed(key, given)}
        if not self.choices:
            raise UsageError(f"{key} needs at least one choice.")
        self.distribution = kinds.CategoricalDistribution(list(self.choices))
        self.extremes = list(self.choices.values())


def _read_range(key: str, given: str, takes: SettingType) -> tuple[float, float, bool]:
    """Its ends in the setting's type, or as written where that is not known, and whether it is logarithmic."""
    match = re.fullmatch(r"(.*?[^.])\.\.([^.].*?)(:log)?", given.strip())
    low, high = (parse_number(end.strip()) for end in match.group(1, 2)) if match else (None, None)
    if not match or low is None or high is None or not -_LARGEST < low <= high < _LARGEST:
        raise UsageError(f"Cannot read the range {key}={given}. Write it as 1..8, 0..0.1 or 1e-4..1e-2:log.")
    if not (takes.whole or takes.real):
        raise UsageError(f"{key} is not a number, so it has no range. List its choices instead.")
    if match[3] and low <= 0:
        raise UsageError(f"The range {key}={given} is logarithmic, so it must start above 0.")
    if not takes.real and (low, high) != (int(low), int(high)):
        raise UsageError(f"{key} takes whole numbers, so the range {given} needs whole ends.")
    looks_whole = takes.whole and isinstance(low, int) and isinstance(high, int)
    if looks_whole and takes.real and high == low + 1:
        raise UsageError(f"The range {key}={given} is ambiguous. Write {low}.0..{high}.0, or the choices {low},{high}.")
    number = int if looks_whole or not takes.real else float
    return number(low), number(high), bool(match[3])
