"""Reading the command line: one-line errors with the nearest valid name, and values as people type them."""

import argparse
import ast
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NoReturn

from lightrl.errors import UsageError, suggest

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9}


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)  # an abbreviation that works today could break with a new flag

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Looks for mistyped names first, since argparse would report a missing argument in their place."""
        commands = next(action.choices for action in self._actions if isinstance(action.choices, dict))
        parser: Any = self
        if words and not words[0].startswith("-"):
            if words[0] not in commands:
                raise UsageError(f"There is no command {words[0]!r}. {suggest(words[0], commands)}")
            parser = commands[words[0]]
        options = [option for action in parser._actions for option in action.option_strings]
        for word in words:
            name = word.partition("=")[0]
            if re.match(r"--?[A-Za-z]", name) and name not in options:
                raise UsageError(f"`{parser.prog}` has no option {name}. {suggest(name, options)}")
        return self.parse_args(words)


def parse_value(text: str) -> Any:
    """A Python literal; 1M or 500k; true, false or none; a,b as a tuple; Linear(...); or else the text itself."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if match := re.fullmatch(r"(\d[\d_]*\.?\d*)([kKMG])", text):
        number = Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2].lower()]
        return int(number) if number == int(number) else float(number)
    if re.fullmatch(r"\d{1,4000}", text):
        return int(text)
    if text.startswith(("Linear(", "Polynomial(")):
        return _parse_schedule(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError):  # the last two are the parser's limits
        return tuple(map(parse_value, text.split(","))) if re.fullmatch(r"[\w:.]+(,[\w:.]+)+", text) else text


def parse_count(text: str) -> Any:
    """As `parse_value`, but where only one number makes sense, so that 1,000,000 is a million."""
    return parse_value(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)


def parse_seeds(text: str) -> Any:
    """A count, or a list, in which commas never group digits."""
    return parse_list(text) if "," in text and text.strip()[0] not in "([" else parse_value(text)


def parse_list(text: str) -> list[Any]:
    """Values between the commas that are outside brackets, as in (64,64),(32,)."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [parse_value(part) for part in parts if part.strip()]


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set needs NAME=VALUE, as in --set algorithm.lr=1e-3, got {assignment!r}.")
        changes[key.strip()] = value if key.strip() == "engine.out" else parse_value(value)
    return changes


def _parse_schedule(text: str) -> Any:
    from lightrl.config import schedules

    try:
        call: Any = ast.parse(text, mode="eval").body
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return getattr(schedules, call.func.id)(*map(ast.literal_eval, call.args), **named)
    except UsageError:
        raise
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise UsageError(
            f"Cannot read {text!r}. Write a schedule as Linear(1e-3, 0) or Linear(1e-3, 0, after=0.5)."
        ) from error


def add_wrapper_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wrapper",
        action="append",
        default=[],
        metavar="CLASS",
        help="wrap the environment in module:Class or file.py:Class, or in 'module:Class(name=value)'; may be repeated",
    )


def with_wrappers(task: Any, wrappers: Sequence[str]) -> Any:
    for text in wrappers:
        if not hasattr(task, "wrap"):
            raise UsageError(f"--wrapper needs an environment, and {task} is not one.")
        name, given = match.groups() if (match := re.fullmatch(r"(?s)(.+?:\w+)(\(.*)", text.strip())) else (text, "()")
        try:
            call: Any = ast.parse(f"wrapper{given}", mode="eval").body
            arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
            if call.args:
                raise ValueError
        except (ValueError, SyntaxError, AttributeError, RecursionError, MemoryError) as error:
            raise UsageError(f"Cannot read {text!r}. Give plain values by name, as in '{name}(steps=50)'.") from error
        task = task.wrap(name, **arguments)
    return task
