"""Opening a stored run. Nothing in its folder is executed unless the caller trusts it."""

import inspect
import json
import os
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.stored_weights import restore
from lightrl.aliases import Plain, Settings
from lightrl.config import serialization, trust, unpickling
from lightrl.data.dataset import Dataset
from lightrl.envs.factory import Env, Task
from lightrl.envs.objective import Objective
from lightrl.errors import UsageError, option
from lightrl.policies.base import Policy
from lightrl.recipe import PARTS, Recipe, read_recipe
from lightrl.runtime import text
from lightrl.storage import checkpoint, layout, migrations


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


def to_play(task: Any) -> Env:
    """The environment that a task is, or that a data set came from."""
    if not isinstance(task, Dataset):
        return Env.of(task)
    if isinstance(task.playable, str):
        raise UsageError(f"{task} cannot be played, since {task.playable}. Name an environment with {option('env')}.")
    return task.playable


class StoredRun:
    def __init__(self, run: str | os.PathLike[str], *, trust: bool) -> None:
        self.path = layout.find_checkpoint(run)
        self.folder, self.trust = layout.run_folder_of(self.path), trust
        self._distrusted = None if trust else self.folder or self.path
        self.checkpoint, self.notices = checkpoint.read_newest_whole(self.path)
        self._original = self._run_own_code() if trust else None

    def algorithm(self, **changes: Any) -> Any:
        with trust.distrusting(self._distrusted):
            algorithm = self._rebuild("algorithm", self.checkpoint.algorithm)
            if not isinstance(algorithm, Algorithm):
                raise UsageError(f"{self.path} names a {type(algorithm).__name__}, which is not an algorithm.")
            algorithm = algorithm.replace(**changes) if changes else algorithm
            restore(algorithm, self.checkpoint)
        return algorithm

    def env_to_score(self) -> Task:
        """Its own task; but a run on a data set is scored where it was in training, in any `eval_env`."""
        is_offline = self.checkpoint.env["$class"].endswith(":Dataset")
        encoded = self._engine_settings().get("eval_env") if is_offline else None
        if isinstance(encoded, str) and Dataset.is_named_by(encoded):
            return Dataset(encoded)
        if encoded is not None and not (isinstance(encoded, dict) and "$class" in encoded):
            encoded = {"$class": "lightrl:Env", "settings": {"source": encoded}}
        with trust.distrusting(self._distrusted):
            task = self._rebuild("env", self.checkpoint.env) if encoded is None else serialization.decode(encoded)
            if not isinstance(task, Task):
                raise UsageError(f"{self.path} names a {type(task).__name__}, which is not an environment.")
            if isinstance(task, Dataset) and task.trust and not self.trust:
                task = task.replace(trust=False)
            if isinstance(source := (task.environment or task).source, serialization.Missing):
                source()
            if task.environment is not None and not self.trust:
                self._refuse_unless_harmless(task.environment)
        return task

    def _refuse_unless_harmless(self, env: Env) -> None:
        try:
            target = env.target
        except trust.Untrusted:
            raise
        except UsageError as error:
            if self.folder and any((self.folder / own).is_file() for own in (layout.RECIPE, layout.OBJECTS)):
                raise UsageError(
                    f"{error} If the run's own code provides it and you trust the run, add --trust."
                ) from error
            raise
        for wrapper, _ in env.wrappers:
            if isinstance(wrapper, serialization.Missing):
                wrapper()
        # A stored name with stored arguments could otherwise call any function at all.
        called = [wrapper for wrapper, arguments in env.wrappers if arguments]
        if (env.arguments or isinstance(env, Objective)) and callable(target) and not env.is_made_by_lightrl:
            called.append(target)
        kinds = gym.Env | gym.vector.VectorEnv | trust.Harmless
        if not all(inspect.isclass(each) and issubclass(each, kinds) for each in called):
            raise UsageError(f"This run makes its environment by calling {env}. If you trust the run, add --trust.")

    def evaluation_settings(self) -> Settings:
        """The run's own Engine settings that bear on evaluation."""
        names = ("eval_max_steps", "eval_epsilon", "eval_num_envs", "threads")
        return {name: value for name, value in self._engine_settings().items() if name in names}

    def _engine_settings(self) -> Settings:
        return {} if self.folder is None else layout.read_config(self.folder)["engine"]["settings"]

    def recipe(self) -> Recipe:
        """As it was run, overrides included. Fitting it with `resume=self.path` continues the run."""
        if self.folder is None:
            raise UsageError(f"{self.path} is outside its run folder, whose {layout.CONFIG} is needed to resume.")
        config = layout.read_config(self.folder)
        if config["format_version"] == 1:
            config["env"] = migrations.upgrade_env(config["env"], self.checkpoint.env_package)
        recipe = Recipe(**{name: self._rebuild(name, config[name]) for name in PARTS})
        recipe = recipe.override({"engine.out": self.folder})  # the folder may have moved
        if self._original is not None:
            recipe._origin = self._original._origin
        return recipe

    def _run_own_code(self) -> Recipe | None:
        if self.folder is None:
            return None
        config, copy = layout.read_config(self.folder), self.folder / layout.RECIPE
        if config["recipe"] is not None and copy.is_file():
            original = layout.relocated(Path(config["recipe"]), self.folder, config)
            recipe = read_recipe(copy, original=original)
            if original.is_file() and original.read_bytes() != recipe._origin.text:
                notice = (
                    f"{original} has changed since this run copied it, and the copy is used. To go on with the new "
                    f"one, say --recipe {text.quoted(original)} --out {text.quoted(self.folder)} --resume auto."
                )
                recipe._origin = replace(recipe._origin, notices=(notice,))
            return recipe
        if (self.folder / layout.OBJECTS).is_file():
            try:
                pickled = unpickling.loads((self.folder / layout.OBJECTS).read_bytes())
            except Exception as error:
                raise UsageError(
                    f"The run's own classes cannot be loaded here ({error}). Open it from the script that made it."
                ) from error
            if pickled["registration"] is not None:
                gym.registry.setdefault(pickled["registration"].id, pickled["registration"])
            return Recipe(**{name: kind(**given) for name, (kind, given) in pickled["parts"].items()})
        return None

    def _rebuild(self, part: str, stored: Plain) -> Any:
        """From the stored settings; the user's own code among them comes from the recipe copy, or else by import."""
        stored = stored | {"settings": {name: self._relocated(each) for name, each in stored["settings"].items()}}
        if part == "env" and (package := self.checkpoint.env_package):
            with suppress(ImportError, trust.Untrusted):  # the id is then reported as unknown
                trust.import_module(package)
        stored = self._with_moved_files(stored)
        if self._original is not None and serialization.mentions_user_code(stored):
            original = getattr(self._original, part)
            settings = {
                name: serialization.decode(value)
                for name, value in stored["settings"].items()
                if not serialization.mentions_user_code(value) or _stands_alone(value, original.settings.get(name))
            }
            if _stands_alone({"$code": stored["$class"]}, type(original)):
                return serialization.find(stored["$class"])(**original._given | settings)
            return original.replace(**settings)
        rebuilt = serialization.decode(stored)
        return rebuilt() if isinstance(rebuilt, serialization.Missing) else rebuilt

    def _with_moved_files(self, plain: Any) -> Any:
        if isinstance(plain, list):
            return [self._with_moved_files(each) for each in plain]
        if not isinstance(plain, dict):
            return plain
        return {
            key: self._relocated(each) if key in ("$class", "$code") else self._with_moved_files(each)
            for key, each in plain.items()
        }

    def _relocated(self, setting: Any) -> Any:
        """A path, or "file.py:Name", as it is now that the project may have moved."""
        if not (isinstance(setting, str) and os.path.isabs(setting) and self.folder):
            return setting
        file, colon, name = setting.rpartition(":") if ".py:" in setting else (setting, "", "")
        moved = layout.relocated(Path(file), self.folder, layout.read_config(self.folder))
        # A stranger may have sent a whole project. The user's own is the one that they work in.
        is_own = moved.anchor == Path.cwd().anchor and Path.cwd().is_relative_to(
            os.path.commonpath([moved, self.folder.resolve()])
        )
        return f"{moved}{colon}{name}" if moved != Path(file) and (self.trust or is_own) else setting


def _stands_alone(stored: object, original: object) -> bool:
    """Whether stored code is to be found by its name, and not taken from the run's copy of its recipe or objects.

    That is so for a named file, which may have been edited since, and for what was set over the recipe's own.
    """
    names = serialization.code_names(stored)
    original_names = serialization.code_names(serialization.encode(original))
    is_named = any(".py:" in name for name in names) or names != original_names
    is_whole = bool(names) and '"$opaque"' not in json.dumps(stored) and not any("__main__:" in name for name in names)
    return is_named and is_whole and not any(isinstance(serialization.find(n), serialization.Missing) for n in names)
