"""What was once public must stay so. `python tests/test_public_api.py` adds what is new to the snapshot."""

import importlib
import inspect
import re
from pathlib import Path

from lightrl.cli import make_parser
from lightrl.config.shipped import shipped_recipes
from lightrl.engine.run import Run
from lightrl.policies.base import Policy
from lightrl.replay.trajectories.sampling import Stored

SNAPSHOT = Path(__file__).parent / "stored" / "public-api.txt"
PACKAGES = [
    "",
    ".algorithms",
    ".experiments",
    ".exploration",
    ".functional",
    ".networks",
    ".optim",
    ".policies",
    ".replay",
]


def arguments(code):
    """Each name, with its position if it can be passed by one, and "!" if it must be given."""
    named = [each for each in inspect.signature(code).parameters.values() if each.name != "self"]
    return {
        f"{each.name}{f'@{place}' * (each.kind is each.POSITIONAL_OR_KEYWORD)}{'!' * (each.default is each.empty)}"
        for place, each in enumerate(named)
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def surface():
    """For each public name, its arguments or flags."""
    found = {"Run.stop": set(), "Run.say": arguments(Run.say), "Stored": set(inspect.signature(Stored).parameters)}
    found |= {f"Policy.{name}": arguments(getattr(Policy, name)) for name in ("act", "reset")}
    for package in (importlib.import_module(f"lightrl{suffix}") for suffix in PACKAGES):
        for name in package.__all__:
            code, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = set() if inspect.isclass(code) and issubclass(code, Exception) else arguments(code)
            ours = [base for base in getattr(code, "__mro__", ()) if base.__module__.startswith("lightrl")]
            methods = {key for base in ours for key, each in vars(base).items() if inspect.isfunction(each)}
            for method in methods & DOCUMENTED:
                found[f"{path}.{method}"] = arguments(getattr(code, method))
    commands = next(action.choices for action in make_parser()._actions if isinstance(action.choices, dict))
    for name, parser in commands.items():
        found[f"command.{name}"] = {flag for action in parser._actions for flag in action.option_strings}
    return found | {"recipes": set(shipped_recipes())}


def stored():
    return {name: set(parts) for name, *parts in map(str.split, SNAPSHOT.read_text().splitlines())}


PAGES = "\n".join(page.read_text(encoding="utf-8") for page in (SNAPSHOT.parents[2] / "docs").glob("*.md"))
DOCUMENTED = set(re.findall(r"[`.]([a-z]\w+)[`(]", PAGES)) | {name.rpartition(".")[2] for name in stored()}


def test_nothing_public_has_gone_moved_or_become_required():
    now = surface()
    for name, before in stored().items():
        assert name in now, f"{name} has gone"
        assert {each.rstrip("!") for each in before} <= {each.rstrip("!") for each in now[name]}, name
        assert {each for each in now[name] if each.endswith("!")} <= before, name


def test_everything_public_is_in_the_snapshot():
    before = stored()
    assert {name: new for name, parts in surface().items() if (new := parts - before.get(name, set()))} == {}


if __name__ == "__main__":
    before = stored()
    merged = before | {name: parts | before.get(name, set()) for name, parts in surface().items()}
    SNAPSHOT.write_text("".join(" ".join([name, *sorted(merged[name])]) + "\n" for name in sorted(merged)))
