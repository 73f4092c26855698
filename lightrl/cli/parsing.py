"""Reading the command line: one-line errors with the nearest valid name, and values as people type them."""

import argparse
import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from lightrl.aliases import Settings
from lightrl.config.setting_types import ANYTHING, SettingType, parse_number
from lightrl.errors import UsageError, suggest

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)  # the last two are the parser's limits


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Looks for mistyped names first, since argparse would report a missing argument in their place."""
        commands = next(action.choices for action in self._actions if isinstance(action.choices, dict))
        parser: argparse.ArgumentParser = self
        if words and not words[0].startswith("-"):
            if words[0] not in commands:
                raise UsageError(f"There is no command {words[0]!r}. {suggest(words[0], commands)}")
            parser = commands[words[0]]
        options = {option: action for action in parser._actions for option in action.option_strings}
        names = [word.partition("=")[0] for word in words if re.match(r"--?[A-Za-z]", word)]
        for name in names:
            if name not in options:  # nor an abbreviation, which could break with a new flag
                raise UsageError(f"`{parser.prog}` has no option {name}. {suggest(name, options)}")
            if isinstance(options[name], argparse._StoreAction) and names.count(name) > 1:
                raise UsageError(f"{name} is given more than once, and only one could count. Leave out the others.")
        return self.parse_args(words)


def parse_value(text: str, takes: SettingType = ANYTHING) -> Any:
    """A Python literal; 1M or 500k; true, no or none; a,b as a tuple; Linear(...); or else the text itself.

    Text that a setting of this type could take for something else than was meant is refused.
    """
    text = text.strip()
    word = text.lower()
    if word in ("none", "null"):
        return None
    if text.startswith(("'", '"')):
        return _parse_literal(text, takes)
    if takes.only_text and not (takes.several and ("," in text or text.startswith(("(", "[")))):
        return text
    if word in ("true", "false"):
        return word == "true"
    if word in _SWITCHES and takes.flag:
        return _SWITCHES[word]
    if text.startswith(("Linear(", "Polynomial(")):
        return _parse_schedule(text)
    if text.startswith(("(", "[", "{")):
        return _parse_literal(text, takes)
    if "," in text:
        return _parse_commas(text, takes)
    if (number := parse_number(text)) is None:
        return _as_text(text, takes)
    if takes.real or not takes.whole:
        return number
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise UsageError(f"{text} is not a whole number as it stands. For thousands, write {text.replace('.', '')}.")
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _as_text(text: str, takes: SettingType) -> str:
    if takes.text:
        return text
    wanted = "a number, such as 0.5, 1e-3 or 500k" if takes.whole or takes.real else "true, false, yes, no, on or off"
    raise UsageError(f"It takes {wanted}. To pass text all the same, put it in quotes that the shell keeps.")


def _parse_literal(text: str, takes: SettingType) -> object:
    if text[0] in "([":
        _refuse_stray_commas(text)
    for read in (ast.literal_eval, json.loads):
        with suppress(*_UNREADABLE):
            return read(text)
    if not re.fullmatch(r"\([^][(){}]*\)|\[[^][(){}]*\]", text):
        raise UsageError("Its brackets or quotes cannot be read. Write it as in Python.")
    items = parse_list(text[1:-1], takes._replace(several=False))  # as in [a,b], where a shell has taken the quotes
    return items if text[0] == "[" else tuple(items)


def _parse_commas(text: str, takes: SettingType) -> object:
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text)
    if is_grouped and takes.whole and not takes.several:
        return int(text.replace(",", ""))
    if not takes.several:
        if (takes.whole or takes.real) and parse_number(text.partition(",")[0]) is not None:
            raise UsageError("It takes one number, with a point for decimals. A list needs brackets, or --grid.")
        return _as_text(text, takes)
    if is_grouped and text[1] == "," and not takes.only_text:
        raise UsageError(f"Write {text.replace(',', '')} for one number, or put a list of several in brackets.")
    if takes.text and not takes.only_text and not re.fullmatch(r"[\w:.+-]+(,[\w:.+-]+)*,?", text):
        with suppress(*_UNREADABLE):
            return ast.literal_eval(text)
        return text
    return tuple(parse_list(text, takes._replace(several=False)))


def _refuse_stray_commas(text: str) -> None:
    """No number in a list starts with a 0 and goes on with a digit, so that comma is inside a number."""
    if match := re.search(r"(?<![\w.])\d+,0\d+", text):
        raise UsageError(f"Commas part the values here. Write {match[0]} without its comma, or with a decimal point.")


def parse_count(text: str) -> float | str:
    """A whole number, in which commas group digits. Anything else stays text, for the setting's check to refuse."""
    with suppress(UsageError):
        count = parse_value(text, SettingType(whole=True))
        if type(count) in (int, float):
            return count
    return text


def parse_seeds(text: str) -> Any:
    """A count, or the seeds themselves as a list of numbers and spans, such as 0-4,9. Spans are read as needed."""
    text = text.strip()
    if not re.search(r"[-,([]|\.\.", text):
        return parse_count(text)
    _refuse_stray_commas(text)
    spans = []
    for part in filter(str.strip, text.strip("()[]").split(",")):
        match = re.fullmatch(r"(\w+)(?:\s*(?:-|\.\.)\s*(\w+))?", part.strip())
        first, last = (parse_number(match[1]), parse_number(match[2] or match[1])) if match else (None, None)
        if not (isinstance(first, int) and isinstance(last, int) and first <= last):
            raise UsageError(f"Cannot read --seeds {text}. Give how many, as in 5, or which, as in 3-5 or 0,7,42.")
        spans.append(range(first, last + 1))
    return (seed for span in spans for seed in span)


def parse_list(text: str, takes: SettingType = ANYTHING) -> list[object]:
    """Values between the commas that are outside brackets and quotes, as in (64,64),(32,)."""
    if not takes.only_text:
        _refuse_stray_commas(text)
    parts, depth = [""], 0
    for piece in re.findall(r"""(?s)"[^"]*"|'[^']*'|.""", text):
        if piece in ("(", "[", "{"):
            depth += 1
        elif piece in (")", "]", "}"):
            depth -= 1
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return [parse_value(part, takes) for part in parts if part.strip()]


def split_assignments(assignments: Iterable[str], flag: str = "--set") -> dict[str, str]:
    """The text of each value, by its setting's name."""
    texts: dict[str, str] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UsageError(f"{flag} needs NAME=VALUE, as in {flag} algorithm.lr=1e-3, got {assignment!r}.")
        if texts.setdefault(key.strip(), text) != text:
            raise UsageError(f"{flag} gives {key.strip()} more than once, and only one could count. Give it once.")
    return texts


@contextmanager
def reading(key: str, text: str) -> Iterator[None]:
    """Says which assignment a refusal is about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"Cannot use {key}={text[:80]}. {error}") from error


def parse_values(texts: Mapping[str, str], type_of: Callable[[str], SettingType]) -> Settings:
    values = {}
    for key, text in texts.items():
        with reading(key, text):
            values[key] = parse_value(text, type_of(key))
    return values


def with_arguments(task: Any, texts: Mapping[str, str]) -> Any:
    """The task with each env.NAME read as its constructor's type for NAME."""
    from lightrl.engine.signatures import type_of

    def changed(values: Settings) -> Any:
        return task.replace(**{key.removeprefix("env."): value for key, value in values.items()}) if values else task

    # Finding the constructor may run the user's file, so the task on which it was found is kept if it can be.
    guesses = dict(texts)
    for key, text in texts.items():
        with suppress(UsageError):
            guesses[key] = text.strip() if key == "env.source" else parse_value(text)
    guessed = changed(guesses)
    values = parse_values(texts, lambda key: type_of(guessed, key.removeprefix("env.")))
    return guessed if repr(values) == repr(guesses) else changed(values)


def _parse_schedule(text: str) -> object:
    from lightrl.config import schedules

    try:
        name, values, named = _parse_call(text)
        return getattr(schedules, name)(*values, **named)
    except UsageError:
        raise
    except _UNREADABLE as error:
        raise UsageError("Write a schedule as Linear(1e-3, 0) or Linear(1e-3, 0, after=0.5).") from error


def _parse_call(text: str) -> tuple[str, list[object], Settings]:
    """Its name, and its literal arguments by place and by name."""
    call = ast.parse(text, mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise ValueError("not a call")
    named = {each.arg: ast.literal_eval(each.value) for each in call.keywords if each.arg}
    if len(named) < len(call.keywords):
        raise UsageError("Give each argument once, by its name.")
    return call.func.id, list(map(ast.literal_eval, call.args)), named


def add_list_argument(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """It takes several values, and may be repeated."""
    parser.add_argument(flag, action="extend", nargs="+", default=[], metavar=metavar, help=help)


def add_run_arguments(parser: argparse.ArgumentParser, also: str = "") -> None:
    parser.add_argument("run", metavar="RUN", help=f"a checkpoint, or a run folder for its last one{also}")
    trust = "execute the run's copy of its recipe, for its own classes"
    parser.add_argument("--trust", action="store_true", help=trust)


def add_wrapper_argument(parser: argparse.ArgumentParser) -> None:
    help = "wrap the environment in module:Class or file.py:Class, or in 'module:Class(name=value)'; may be repeated"
    parser.add_argument("--wrapper", action="append", default=[], metavar="CLASS", help=help)


def with_wrappers(task: Any, wrappers: Sequence[str]) -> Any:
    for text in wrappers:
        if not hasattr(task, "wrap"):
            raise UsageError(f"--wrapper needs an environment, and {task} is not one.")
        call = re.fullmatch(r"(?s)(.+?:\w+)(\(.*)", text.strip())
        name, given = call.groups() if call else (text, "()")
        try:
            _, values, arguments = _parse_call(f"wrapper{given}")
            if values:
                raise ValueError("an argument without a name")
        except _UNREADABLE as error:
            example = f"{name}(steps=50)"
            raise UsageError(f"Cannot read {text!r}. Give plain values once, by name, as in '{example}'.") from error
        task = task.wrap(name, **arguments)
    return task
