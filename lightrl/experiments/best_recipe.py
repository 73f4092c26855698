"""Writing a recipe as a short Python file, with only the settings that were given."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from lightrl.config import serialization
from lightrl.config.configurable import Configurable
from lightrl.config.user_code import FILE_MODULE
from lightrl.errors import UsageError
from lightrl.recipe import PARTS, Recipe, read_recipe
from lightrl.storage import files


class _Unwritable(Exception):
    """A value that no import could bring back."""


def write_recipe(recipe: Recipe, path: Path, headline: str) -> None:
    """It stands alone if it can. Code of the user's comes from a copy of their recipe file, or from a pickle."""
    has_own_code = serialization.mentions_user_code(_encoded(recipe)) or recipe.env.registration is not None
    imports, body = {"from lightrl import Engine, Env, Recipe"}, None
    with suppress(_Unwritable, UsageError, OSError):
        if has_own_code and recipe._origin.path is not None:
            body = _as_changes(recipe, path.with_stem(f"{path.stem}-base"), imports)
        elif not recipe._pretrained and (recipe.env.registration is None or ":" in str(recipe.env.source)):
            body = "Recipe(\n" + "".join(f"    {p}={_source(getattr(recipe, p), imports, 1)},\n" for p in PARTS) + ")"
    if body is None:
        with files.replacing(path.with_suffix(".pkl")) as draft:
            draft.write_bytes(cloudpickle.dumps(recipe))
        imports = {"import pickle\nfrom pathlib import Path"}
        body = 'pickle.loads(Path(__file__).with_suffix(".pkl").read_bytes())'
    with files.replacing(path) as draft:
        draft.write_text("\n\n".join([f'"""{headline}"""', "\n".join(sorted(imports)), f"recipe = {body}\n"]), "utf-8")


def _encoded(recipe: Recipe) -> Any:
    return serialization.encode([getattr(recipe, part) for part in PARTS])


def _as_changes(recipe: Recipe, copy: Path, imports: set[str]) -> str:
    with files.replacing(copy) as draft:
        draft.write_bytes(recipe._origin.text)
    original, changes = read_recipe(copy, original=recipe._origin.path), {}
    for part in PARTS:
        before = serialization.encode(getattr(original, part).settings)
        for name, value in getattr(recipe, part).settings.items():
            if name not in before or serialization.encode(value) != before[name]:
                changes[f"{part}.{name}"] = value
    if _encoded(original.override(changes)) != _encoded(recipe):
        raise _Unwritable
    lines = "".join(f"    {key!r}: {_source(value, imports)},\n" for key, value in changes.items())
    imports.update(["from pathlib import Path", "from lightrl.recipe import read_recipe"])
    base = f"read_recipe(Path(__file__).with_name({copy.name!r}), original=Path({str(recipe._origin.path)!r}))"
    return f"{base}\nrecipe = recipe.override({{\n{lines}}})"


def _source(value: Any, imports: set[str], depth: int = 0) -> str:
    """At a `depth` of 1, many settings get a line each."""
    if isinstance(value, Configurable):
        given = [f"{name}={_source(each, imports)}" for name, each in vars(value).get("_given", {}).items()]
        is_long = depth and len(", ".join(given)) > 80
        inside = "".join(f"\n        {each}," for each in given) + "\n    " if is_long else ", ".join(given)
        return f"{_source(type(value), imports)}({inside})"
    if inspect.isclass(value) or inspect.isfunction(value):
        module, _, name = (qualified := serialization.qualified_name(value)).rpartition(":")
        if module.endswith(".py"):
            imports.add("from lightrl.config.user_code import load_named")
            return f"load_named({qualified!r})"
        if module.startswith(("__main__", FILE_MODULE)) or not name.isidentifier():
            raise _Unwritable
        if qualified not in ("lightrl:Engine", "lightrl:Env"):
            imports.add(f"from {module} import {name}")
        return name
    if type(value) in (list, tuple):
        inside = ", ".join(_source(each, imports) for each in value)
        return f"[{inside}]" if isinstance(value, list) else f"({inside}{',' * (len(value) == 1)})"
    encoded = serialization.encode(value)
    if any(mark in str(encoded) for mark in ("$code", "$class", "$opaque")):
        raise _Unwritable
    imports.update(["import numpy"] if "$array" in str(encoded) else [])
    return serialization.as_source(encoded)
