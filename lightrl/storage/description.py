"""The files that say what a run is: its config, and its recipe or the objects of its script."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cloudpickle

from lightrl.aliases import Plain, Settings
from lightrl.config import origins, serialization
from lightrl.runtime.version import __version__
from lightrl.storage import files, layout
from lightrl.storage.experiment import Experiment

_PACKAGES = ("torch", "lightning", "torchrl", "tensordict", "gymnasium", "numpy")


@dataclass(frozen=True)
class Origin:
    """The recipe file that a run came from, if any, its text when it was loaded, and what to tell the user of it."""

    path: Path | None = None
    text: bytes = b""
    notices: tuple[str, ...] = ()

    @property
    def name(self) -> str | None:
        return None if self.path is None else self.path.stem


def project_for(origin: Origin, task: Any, folder: Path | None = None) -> Path:
    """The folder that paths among the settings count from. `folder` may hold the run as it was before."""
    config = _earlier_config(folder)
    if folder is not None and "project" in config:
        return layout.relocated(Path(config["project"]), folder, config)
    file = origin.path or getattr(task.environment, "file", None)
    return Path.cwd() if file is None else origins.project_of(file)


class Description:
    """Args:
    parts: the `algorithm`, the `env` and the `engine`.
    resolved: the Engine's settings that the run has filled in.
    is_changed: whether a resumed run goes on as another experiment.
    eval_env: from `describe_task`, or None if the run has none.
    """

    def __init__(
        self,
        folder: Path,
        parts: Mapping[str, Any],
        resolved: Settings,
        experiment: Experiment,
        origin: Origin,
        project: Path,
        *,
        is_changed: bool,
        eval_env: dict[str, str] | None,
    ) -> None:
        self._folder = folder
        encoded = {name: serialization.encode(part) for name, part in parts.items()}
        before = _earlier_config(folder)
        settings, resolved = encoded["engine"]["settings"], serialization.encode(resolved)
        automatic = [
            name for name in resolved if settings.get(name) is None or _was_automatic(before, name, resolved[name])
        ]
        settings.update(resolved)
        recipe, self._code = origin.path and str(origin.path), {}
        if origin.path is not None:
            self._code = {layout.RECIPE: origin.text}
        elif before and not is_changed:  # the first copy stands
            recipe = before["recipe"]
            self._code = {
                name: (folder / name).read_bytes()
                for name in (layout.RECIPE, layout.OBJECTS)
                if (folder / name).is_file()
            }
        elif serialization.mentions_user_code(encoded) or parts["env"].registration:
            self._code = _pickle_user_code(parts)
        else:
            self._code = {layout.RECIPE: _recipe_text(encoded).encode()}
        versions = {"lightrl": __version__, "python": platform.python_version()}
        self._config = {
            "format_version": layout.FORMAT_VERSION,
            **encoded,
            "recipe": recipe,
            "versions": versions | {package: version(package) for package in _PACKAGES},
            "folder": str(folder.resolve()),
            "project": str(project),
            "automatic": automatic,
            "experiment": experiment.to_plain(),
            "eval_env": eval_env,
        }

    def write(self) -> None:
        with files.writing(self._folder / layout.CONFIG):
            self._folder.mkdir(parents=True, exist_ok=True)
            files.write_json(self._folder / layout.CONFIG, self._config)  # first, so that what a kill leaves is a run's
            (self._folder / layout.CHECKPOINTS).mkdir(exist_ok=True)
            for name, content in self._code.items():
                with files.replacing(self._folder / name) as draft:
                    draft.write_bytes(content)
            if layout.OBJECTS not in self._code:
                (self._folder / layout.OBJECTS).unlink(missing_ok=True)

    def is_intact(self) -> bool:
        return (self._folder / layout.CONFIG).is_file() and (self._folder / layout.CHECKPOINTS).is_dir()


def _earlier_config(folder: Path | None) -> Plain:
    return layout.read_config(folder) if folder is not None and (folder / layout.CONFIG).is_file() else {}


def _was_automatic(config: Plain, name: str, value: object) -> bool:
    return name in config.get("automatic", ()) and config["engine"]["settings"][name] == value


def _recipe_text(parts: dict[str, Any]) -> str:
    """For a run that had no recipe file, one that repeats it in a new folder."""
    engine = parts["engine"] | {"settings": parts["engine"]["settings"] | {"out": None}}
    body = "".join(
        f"    {name}={serialization.as_source(part)},\n" for name, part in (parts | {"engine": engine}).items()
    )
    modules = {"lightrl", *re.findall(r"\b(numpy(?=\.array\()|lightrl(?:\.[a-z_]+)+(?=\.\w+[(,]))", body)}
    return "".join(f"import {module}\n" for module in sorted(modules)) + f"\nrecipe = lightrl.Recipe(\n{body})\n"


def _pickle_user_code(parts: Mapping[str, Any]) -> dict[str, bytes]:
    """Takes the place of the recipe copy for a run started from a script or a notebook."""
    try:
        makers = {name: (type(part), vars(part).get("_given", {})) for name, part in parts.items()}
        pickled = cloudpickle.dumps({"parts": makers, "registration": parts["env"].registration})
    except Exception:  # a callback holding an open file, say: the script itself can still resume the run
        return {}
    return {layout.OBJECTS: pickled}
