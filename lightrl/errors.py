"""The two ways a run can fail, and the wording of remedies."""

from collections.abc import Iterable
from contextvars import ContextVar
from difflib import get_close_matches

on_command_line: ContextVar[bool] = ContextVar("on_command_line", default=False)


class UsageError(ValueError):
    """A mistake the user can correct. The message names the cause and the remedy; the command line exits with 2."""


class RunError(RuntimeError):
    """A failure while running, such as a dead worker or a NaN. The command line exits with 1."""


class NotFinite(RunError):
    """A loss or a gradient that has become NaN or infinite."""


class Untraceable(Exception):
    """Why something stays eager. Its text follows the word "because", and no user sees it raised."""


def option(name: str, value: object = None) -> str:
    """An argument as the user would write it where they are: `--resume auto`, or `resume="auto"` in Python."""
    if on_command_line.get():
        return f"--{name}" if value is None else f"--{name} {value}"
    return f"`{name}`" if value is None else f'{name}="{value}"'


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence naming the nearest valid name, or listing a few when none is near."""
    by_lower_case = {option.lower(): option for option in valid}
    close = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    close = close or [option for option in by_lower_case if name and name.lower() in option]
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    options = sorted(by_lower_case.values())
    if not options:
        return "There are none to choose from."
    return f"Choose from: {', '.join(options[:24])}{', ...' if len(options) > 24 else '.'}"
