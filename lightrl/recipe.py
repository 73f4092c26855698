"""A recipe: an algorithm, an environment and an Engine, usually kept in a Python file."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.stored_weights import take_weights
from lightrl.aliases import Plain
from lightrl.config.configurable import Configurable
from lightrl.config.hints import suggest_setting
from lightrl.config.shipped import find_recipe
from lightrl.config.user_code import run_file
from lightrl.engine import Engine
from lightrl.errors import UsageError, suggest
from lightrl.storage.description import Origin

PARTS = ("algorithm", "env", "engine")


class Recipe:
    """A recipe file sets `recipe = Recipe(algorithm=PPO(...), env=..., engine=Engine(...))`."""

    def __init__(self, algorithm: Algorithm, env: object, engine: Engine | None = None) -> None:
        if not isinstance(algorithm, Algorithm):
            raise UsageError(f"A recipe's algorithm must be an instance, such as PPO(), got {algorithm!r}.")
        if not isinstance(engine, Engine | None):
            raise UsageError(f"A recipe's engine must be an instance, such as Engine(), got {engine!r}.")
        self.algorithm, self.env, self.engine = algorithm, algorithm.problem.task(env), engine or Engine()
        self._origin = Origin()
        self._pretrained = algorithm.spaces is not None

    @classmethod
    def load(cls, recipe: str | os.PathLike[str]) -> "Recipe":
        """Executes a recipe file, given by its path or by the name of one that ships with lightrl."""
        return read_recipe(find_recipe(recipe))

    def override(self, changes: Mapping[str, object]) -> Self:
        """A copy with `changes` such as {"algorithm.lr": 1e-3, "engine.seed": 2}, and an algorithm of its own.

        That is untrained, unless this recipe was made with a trained one, whose weights it then takes.
        """
        parts = {name: getattr(self, name) for name in PARTS}
        for key in changes:
            part, dot, _ = key.partition(".")
            if part not in parts or not dot:
                known = [f"{name}.{setting}" for name in PARTS for setting in parts[name].settings]
                same = [candidate for candidate in known if candidate.endswith(f".{key}")]
                undotted = {*self.algorithm.settings, *self.engine.settings}
                hint = suggest(key, same or known) if same or dot else suggest_setting(key, undotted)
                raise UsageError(f"{key!r} must start with algorithm., engine. or env. {hint}")
            name = key.split(".")[1]
            other = {"algorithm": "engine", "engine": "algorithm"}.get(part)
            if other and name not in parts[part].settings and name in parts[other].settings:
                raise UsageError(f"The {part} has no setting {name!r}. Did you mean '{other}.{name}'?")
        parts = _apply(parts, changes)
        if parts["algorithm"] is self.algorithm:  # or a loop over seeds would go on training one set of weights
            parts["algorithm"] = self.algorithm.replace() if self.algorithm.spaces else copy.deepcopy(self.algorithm)
        if self._pretrained:
            take_weights(parts["algorithm"], self.algorithm.spaces, self.algorithm.state_dict())
        changed = type(self)(**parts)
        changed._origin = self._origin
        return changed

    def fit(self, *, resume: str | os.PathLike[str] | None = None) -> Plain:
        """`Engine.fit`, which also keeps a copy of the recipe's file in the run folder."""
        return self.engine._fit(self.algorithm, self.env, resume, self._origin)


def read_recipe(path: Path, *, original: Path | None = None) -> Recipe:
    """`original` is where a run's copy came from."""
    text = path.read_bytes()
    recipe = getattr(run_file(path, original=original), "recipe", None)
    if not isinstance(recipe, Recipe):
        raise UsageError(f"{path} must set `recipe = Recipe(algorithm=..., env=..., engine=...)`.")
    recipe._origin = Origin((original or path).resolve(), text)
    return recipe


def _apply(current: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`current` with the changes made. A dotted key rebuilds the object that its first part names."""
    result = {**current, **{key: value for key, value in changes.items() if "." not in key}}
    for name in dict.fromkeys(key.partition(".")[0] for key in changes if "." in key):
        if name not in result:
            raise UsageError(f"There is no setting {name!r}. {suggest_setting(name, result)}")
        if not isinstance(result[name], Configurable):
            raise UsageError(f"{name} is {result[name]!r}, which has no settings of its own. Set {name} itself.")
        inner = {key.partition(".")[2]: value for key, value in changes.items() if key.startswith(f"{name}.")}
        settings = _apply(result[name].settings, inner)
        result[name] = result[name].replace(**{key.partition(".")[0]: settings[key.partition(".")[0]] for key in inner})
    return result
