"""Where code comes from: the user's own project or package, or else Python, lightrl or some other library."""

import json
import re
import sys
import sysconfig
from functools import cache
from importlib import metadata
from pathlib import Path

# Libraries even where they are installed from a checkout, or lie on the path as plain folders.
_FOUNDATIONS = {"lightrl", "cloudpickle", "gymnasium", "lightning", "numpy", "scipy", "tensordict", "torch", "torchrl"}
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


def is_own(code: object) -> bool:
    """Whether this class or function is the user's."""
    return is_own_module(getattr(code, "__module__", None) or "builtins")


def is_own_module(name: str) -> bool:
    if name.partition(".")[0] in _FOUNDATIONS:
        return False
    module = vars(sys.modules[name]) if name in sys.modules else {}
    if file := module.get("__file__") or next(iter(module.get("__path__", ())), None):
        return is_own_file(Path(file))
    # Without a file it is built into Python, or else it is a notebook's or came out of a pickle.
    return name == "__main__" or (name.partition(".")[0] not in sys.stdlib_module_names and not module.get("__spec__"))


@cache
def is_own_file(file: Path) -> bool:
    file = file.resolve()
    if file.is_relative_to(Path(__file__).resolve().parents[1]):
        return False
    for folder in file.parents:
        if folder.name in _PACKAGE_FOLDERS or (str(folder) in sys.path and any(folder.glob("*.dist-info"))):
            return _is_own_package(folder, file.relative_to(folder).parts[0].partition(".")[0])
    return not is_standard_library(file)


def is_standard_library(file: Path) -> bool:
    inside = any(file.is_relative_to(Path(sysconfig.get_path(kind)).resolve()) for kind in ("stdlib", "platstdlib"))
    return inside and not set(file.parts) & set(_PACKAGE_FOLDERS)


def project_of(file: Path) -> Path:
    """The nearest folder above a source file that is a project's root, or else the file's own."""
    marked = (each for each in file.parents if (each / "pyproject.toml").exists() or (each / ".git").exists())
    return next(marked, file.parent)


@cache
def _is_own_package(folder: Path, package: str) -> bool:
    """An installed package is the user's if it requires lightrl, or if it did not come from an index."""
    if package in _FOUNDATIONS:
        return False
    installed = list(metadata.distributions(path=[str(folder)]))
    listed = re.compile(rf"^{re.escape(package)}($|[/.])", re.MULTILINE)
    owners = [
        each for each in installed if listed.search(each.read_text("RECORD") or each.read_text("top_level.txt") or "")
    ]
    return all(_requires(each, "lightrl") or _came_by_path(each, installed) for each in owners)


def _came_by_path(distribution: metadata.Distribution, installed: list[metadata.Distribution]) -> bool:
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not source or (distribution.read_text("INSTALLER") or "").strip() == "conda":  # which records its build folder
        return False
    # Machines without a network get their libraries as wheel files too, but there something else requires them.
    return "archive_info" not in source or not any(_requires(each, distribution.name) for each in installed)


def _requires(distribution: metadata.Distribution, name: str) -> bool:
    pattern = "[-_.]".join(map(re.escape, re.split(r"[-_.]", name))) + r"(?![\w.-])"
    return any(re.match(pattern, each, re.IGNORECASE) for each in distribution.requires or ())
