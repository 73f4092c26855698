"""Opening a stored run. Nothing in its folder is executed unless the caller trusts it."""

import importlib
import inspect
import os
import pickle
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym

from lightrl import storage
from lightrl.config import serialization
from lightrl.envs.factory import Env, Task
from lightrl.envs.objective import Objective
from lightrl.errors import UsageError
from lightrl.policies.base import Policy
from lightrl.recipe import PARTS, Recipe, read_recipe


def load_policy(run: str | os.PathLike[str], *, trust: bool = False) -> Policy:
    """The trained policy, on the CPU and with its normalisers. It needs no environment.

    Args:
        run: a checkpoint, or a run folder, whose last checkpoint is taken.
        trust: let the run's copy of its recipe be executed. That is needed only if the run uses classes of its own
            that cannot be imported.
    """
    stored = StoredRun(run, trust=trust)
    for notice in stored.notices:
        warnings.warn(notice, stacklevel=2)
    algorithm = stored.algorithm()
    if not hasattr(algorithm, "policy"):
        raise UsageError(
            f"The run in {run} has no policy. Open it with {type(algorithm).__name__}.load_from_checkpoint."
        )
    return algorithm.policy.eval()


class StoredRun:
    def __init__(self, run: str | os.PathLike[str], *, trust: bool) -> None:
        self.path = storage.find_checkpoint(run)
        self.folder, self.trust = storage.run_folder_of(self.path), trust
        self.checkpoint, self.notices = storage.read_newest_whole(self.path)[1:]
        self._original = self._run_own_code() if trust else None

    def algorithm(self) -> Any:
        algorithm = self._rebuild("algorithm", self.checkpoint[storage.KEY]["algorithm"])
        algorithm.restore(self.checkpoint)
        return algorithm

    def env(self) -> Task:
        task = self._rebuild("env", self.checkpoint[storage.KEY]["env"])
        if isinstance(source := (task.environment or task).source, serialization.Missing):
            source()
        if task.environment is not None and not self.trust:
            self._refuse_unless_harmless(task.environment)
        return task

    def _refuse_unless_harmless(self, env: Env) -> None:
        if env.file is not None and env.file.is_relative_to((self.folder or self.path.parent).resolve()):
            serialization.Missing(str(env))()
        try:
            target = env.target
        except UsageError as error:
            if self.folder and any((self.folder / own).is_file() for own in (storage.RECIPE, storage.OBJECTS)):
                raise UsageError(
                    f"{error} If the run's own code provides it and you trust the run, add --trust."
                ) from error
            raise
        # A stored name with stored arguments could otherwise call any function at all.
        is_env_class = inspect.isclass(target) and issubclass(target, gym.Env | gym.vector.VectorEnv)
        if (
            (env.arguments or isinstance(env, Objective))
            and callable(target)
            and not is_env_class
            and not env.is_made_by_lightrl
        ):
            raise UsageError(f"This run makes its environment by calling {env}. If you trust the run, add --trust.")

    def evaluation_settings(self) -> dict[str, Any]:
        """The run's own Engine settings that bear on evaluation."""
        settings = {} if self.folder is None else storage.read_config(self.folder)["engine"]["settings"]
        return {name: settings[name] for name in ("eval_max_steps", "threads") if name in settings}

    def recipe(self) -> Recipe:
        """As it was run, overrides included. Fitting it with `resume=self.path` continues the run."""
        if self.folder is None:
            raise UsageError(f"{self.path} is outside its run folder, whose {storage.CONFIG} is needed to resume.")
        config = storage.read_config(self.folder)
        recipe = Recipe(**{name: self._rebuild(name, config[name]) for name in PARTS})
        recipe = recipe.override({"engine.out": self.folder})  # the folder may have moved
        if self._original is not None:
            recipe._origin = self._original._origin
        return recipe

    def _run_own_code(self) -> Recipe | None:
        if self.folder is None:
            return None
        original = storage.read_config(self.folder)["recipe"]
        if original is not None and (self.folder / storage.RECIPE).is_file():
            return read_recipe(self.folder / storage.RECIPE, original=Path(original))
        if (self.folder / storage.OBJECTS).is_file():
            try:
                pickled = pickle.loads((self.folder / storage.OBJECTS).read_bytes())
            except Exception as error:
                raise UsageError(
                    f"The run's own classes cannot be loaded here ({error}). Open it from the script that made it."
                ) from error
            if pickled["registration"] is not None:
                gym.registry.setdefault(pickled["registration"].id, pickled["registration"])
            return Recipe(**{name: kind(**given) for name, (kind, given) in pickled["parts"].items()})
        return None

    def _rebuild(self, part: str, stored: dict[str, Any]) -> Any:
        """From the stored settings; the user's own code among them comes from the recipe copy, or else by import."""
        if part == "env" and (package := self.checkpoint[storage.KEY]["env_package"]):
            with suppress(ImportError):  # the id is then reported as unknown
                importlib.import_module(package)
        if self._original is not None and serialization.mentions_user_code(stored):
            settings = {
                name: value for name, value in stored["settings"].items() if not serialization.mentions_user_code(value)
            }
            return getattr(self._original, part).replace(**serialization.decode(settings))
        rebuilt = serialization.decode(stored)
        return rebuilt() if isinstance(rebuilt, serialization.Missing) else rebuilt
