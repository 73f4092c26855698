"""Reading the sections of a docstring, so that `help` and the manual can explain inherited settings."""

import inspect
import re
import textwrap
from collections.abc import Mapping

_KEY = r"^ {0,4}([\w*][\w*, ]*)(?: \([^\n]*?\))?:\s"  # a name, and any default in brackets


def split(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Its prose, and the entries of its sections by name."""
    prose, *sections = re.split(r"(?m)^(Args|Attributes|Returns):$", inspect.cleandoc(docstring or ""))
    entries: dict[str, str] = {}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Returns":
            entries["returns"] = " ".join(body.split())
            continue
        _, *parts = re.split(_KEY, body, flags=re.MULTILINE)
        for key, text in zip(parts[::2], parts[1::2], strict=True):
            if not key.startswith("*"):
                entries.setdefault(key, " ".join(text.split()))
    return prose, entries


def with_settings(docstring: str | None, meanings: Mapping[str, str], defaults: Mapping[str, str]) -> str:
    """The docstring, with these as its arguments."""
    text = re.sub(r"(?ms)^Args:$.*?(?=^(Attributes|Returns):$|\Z)", "", inspect.cleandoc(docstring or ""))
    lines = []
    for name, meaning in meanings.items():
        key = f"{name} ({defaults[name]})".replace(" ", "\0") if name in defaults else name  # so that it stays whole
        entry = textwrap.fill(f"{key}: {meaning}", 112, initial_indent=" " * 4, subsequent_indent=" " * 8)
        lines.append(entry.replace("\0", " "))
    return "\n".join([text.rstrip(), "", "Args:", *lines]).lstrip()
