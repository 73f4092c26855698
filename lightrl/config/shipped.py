"""Finding recipe files, among them those that ship with lightrl, without running them."""

import ast
import os
from pathlib import Path

from lightrl.errors import UsageError, suggest


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "_recipes" if (package / "_recipes").is_dir() else package.parent / "recipes"  # wheel, checkout
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def headline(path: Path) -> str:
    return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]


def recipes_for(env: str, method: str) -> list[str]:
    """The shipped recipes whose `env` is this id, with those for this method first."""
    found = []
    for name, path in shipped_recipes().items():
        source = path.read_text(encoding="utf-8")
        if f'env="{env}"' in source or f'env=Env("{env}")' in source:
            found.append((f"algorithm={method}(" not in source, len(name), name))
    return [name for *_, name in sorted(found)]


def find_recipe(recipe: str | os.PathLike[str]) -> Path:
    path, shipped = Path(recipe).expanduser(), shipped_recipes()
    if path.is_file():
        return path
    name = path.name.removesuffix(".py")
    if name in shipped and path.parent in (Path(), Path("recipes")):
        return shipped[name]
    neighbours = [str(other) for other in path.parent.glob("*.py")]
    candidates = neighbours if neighbours and len(path.parts) > 1 else [*neighbours, *shipped]
    raise UsageError(f"There is no recipe {str(recipe)!r}. {suggest(str(path) if neighbours else name, candidates)}")
