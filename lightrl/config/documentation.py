"""Reading the sections of a docstring, so that `help` and the manual can explain inherited settings."""

import inspect
import re
import textwrap
from collections.abc import Mapping

INHERITED = "Inherited settings"


def split(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Its prose, and the entries of its sections by name."""
    prose, *sections = re.split(rf"(?m)^(Args|Attributes|Returns|{INHERITED}):$", inspect.cleandoc(docstring or ""))
    entries: dict[str, str] = {}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Returns":
            entries["returns"] = " ".join(body.split())
            continue
        for key, text in re.findall(r"(?ms)^ {0,4}([\w*][\w*, ]*): (.*?)(?=^ {0,4}[\w*][\w*, ]*: |\Z)", body):
            if not key.startswith("*"):
                entries.setdefault(key, " ".join(text.split()))
    return prose, entries


def with_inherited(docstring: str | None, entries: Mapping[str, str]) -> str:
    lines = (
        textwrap.fill(f"{name}: {text}", 112, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in entries.items()
    )
    return "\n".join([inspect.cleandoc(docstring or ""), "", f"{INHERITED}:", *lines]).lstrip()
