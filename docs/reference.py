"""A MkDocs hook that writes the command and API references from the code."""

import argparse
import importlib
import inspect
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

from mkdocs.structure.files import File, Files

from lightrl.cli import make_parser

PACKAGES = ["", ".algorithms", ".experiments", ".exploration", ".replay", ".functional"]
METHODS = {
    "Engine": ["fit", "evaluate"],
    "Recipe": ["load", "override", "fit"],
    "VAE": ["encode", "decode", "as_encoder"],
}
METHODS |= {"Algorithm": ["load_from_checkpoint", "optimize", "record", "now"]}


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
    bases = [base for base in getattr(code, "__mro__", [])[1:] if base.__module__.startswith("lightrl")]
    summaries, entries = zip(*(split(each.__doc__) for each in (code, *bases)), strict=True)
    yield summaries[0]
    merged = {key: text for some in reversed(entries) for key, text in some.items()} | entries[0]
    yield "\n".join(f"- `{key}`: {merged[key]}" for key in dict.fromkeys(key for some in entries for key in some))


def split(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Its prose, and the entries of its sections by name."""
    prose, *sections = re.split(r"(?m)^(Args|Attributes|Returns):$", inspect.cleandoc(docstring or ""))
    entries = {}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Returns":
            entries["returns"] = " ".join(body.split())
            continue
        for key, text in re.findall(r"(?ms)^ {0,4}([\w*, ]+): (.*?)(?=^ {0,4}[\w*][\w*, ]*: |\Z)", body):
            if not key.strip().startswith("*"):
                entries[key.strip()] = " ".join(text.split())
    return prose, entries
