"""A MkDocs hook that writes the command and API references from the code."""

import argparse
import importlib
import inspect
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

from mkdocs.structure.files import File, Files

from lightrl.cli import make_parser
from lightrl.config.documentation import split

PACKAGES = [
    "",
    ".algorithms",
    ".experiments",
    ".exploration",
    ".policies",
    ".networks",
    ".optim",
    ".replay",
    ".functional",
]
METHODS = {
    "Engine": ["fit", "evaluate"],
    "Recipe": ["load", "override", "fit"],
    "VAE": ["encode", "decode", "as_encoder"],
}
METHODS |= {"Algorithm": ["load_from_checkpoint", "optimize", "run_update", "make_optimizer", "record", "now"]}
METHODS |= {
    "OffPolicy": ["make_replay", "annotate", "features", "next_features", "scale_rewards", "prioritize"],
    "Policy": ["act", "reset", "initial_state", "step", "forward", "choose"],
    "TeamPolicy": ["act", "reset"],
    "QPolicy": ["values"],
    "BoundedPolicy": ["best", "explore"],
    "Core": ["cell", "forward"],
    "Sampler": ["draw", "weights", "on_add", "on_errors"],
    "Storage": ["held_slots", "read", "ages", "episode_span", "later"],
}


def on_files(files: Files, config: Any) -> Files:
    warnings.filterwarnings("ignore", "Creating .*WeightUpdater")  # torchrl's, as it is imported
    for name, parts in (("commands.md", commands()), ("api.md", api())):
        files.append(File.generated(config, name, content="\n\n".join(parts)))
    return files


def commands() -> Iterator[str]:
    yield "# Commands"
    for name, parser in next(each.choices for each in make_parser()._actions if isinstance(each.choices, dict)).items():
        parser.formatter_class = partial(argparse.HelpFormatter, width=100)
        yield f"## {name}\n\n```text\n{parser.format_help()}```"


def api() -> Iterator[str]:
    yield "# API"
    for package in (importlib.import_module(f"lightrl{suffix}") for suffix in PACKAGES):
        yield f"## {package.__name__}"
        for name in package.__all__:
            yield from describe(name, code := getattr(package, name), "###")
            for method in METHODS.get(name, []):
                yield from describe(f"{name}.{method}", getattr(code, method), "####")


def describe(name: str, code: Any, heading: str) -> Iterator[str]:
    """A class lists the settings that it inherits too."""
    yield f"{heading} {name}"
    if not (inspect.isclass(code) and issubclass(code, Exception)):
        parameters = inspect.signature(code).parameters.values()
        shown = (str(each.replace(annotation=each.empty)) for each in parameters if each.name != "self")
        yield f"`{name}({', '.join(shown)})`"
    summary, entries = split(code.__doc__)
    yield summary
    yield "\n".join(f"- `{key}`: {text}" for key, text in entries.items())
