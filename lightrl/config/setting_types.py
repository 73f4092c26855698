"""Which arguments a constructor takes, and of what kinds, so that text from the command line is read as meant."""

import ast
import inspect
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

_SUFFIXES = {"k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9}
_TEXT = {"str", "PathLike", "Path"}
_SEVERAL = {"Sequence", "Iterable", "Collection", "tuple", "Tuple", "list", "List", "ndarray", "NDArray", "Tensor"}
_NO_KIND = {"None", "NoneType", "Optional", "Union"}


class SettingType(NamedTuple):
    """Attributes:
    whole, real: numbers. Both are set where it is not known whether they must be whole.
    several: a sequence of the other kinds.
    only_text: even what looks like a number is text.
    """

    flag: bool = False
    whole: bool = False
    real: bool = False
    text: bool = False
    several: bool = False
    only_text: bool = False


ANYTHING = SettingType(flag=True, whole=True, real=True, text=True, several=True)


def type_of_parameter(annotation: object, default: object) -> SettingType:
    """By the names in its annotation, which may itself be text, or else by its default."""
    written = re.sub(r"Callable\[.*\]", "Callable", inspect.formatannotation(annotation))
    names = set(re.findall(r"(\w+)\b(?!\.)", written)) - _NO_KIND
    if "Any" not in names and names & {"bool", "int", "float", "Rate", "Literal", *_TEXT}:
        return SettingType(
            flag="bool" in names,
            whole="int" in names and not names & {"float", "Rate"},
            real=bool(names & {"float", "Rate"}),
            text=bool(names & {"Literal", "Callable", "Rate", *_TEXT}),
            several=bool(names & _SEVERAL),
            only_text=names <= _TEXT | _SEVERAL,
        )
    if isinstance(default, bool):
        return SettingType(flag=True)
    if isinstance(default, int | float):
        return SettingType(whole=isinstance(default, int), real=True)  # `gravity=10` takes 9.81 too
    return ANYTHING._replace(flag=not isinstance(default, str))


def parameters_of(maker: Any) -> dict[str, inspect.Parameter] | None:
    try:
        found = dict(inspect.signature(maker).parameters)
    except (TypeError, ValueError):
        return None
    if inspect.isclass(maker) and type(maker).__call__ is not type.__call__:  # torchrl's metaclass takes anything
        found |= list(inspect.signature(maker.__init__).parameters.items())[1:]
    return found


def parameter_names(maker: object) -> list[str]:
    """With "**" among them if it takes any keyword."""
    if (parameters := parameters_of(maker)) is None:
        return ["**"]
    return ["**" if each.kind is each.VAR_KEYWORD else name for name, each in parameters.items()]


def parse_number(text: str) -> int | float | None:
    """As Python writes it, or as 500k, 1.5M, 007 or inf. None if it is not a number."""
    if match := re.fullmatch(r"([+-]?\d[\d_]{0,99}(?:\.\d*)?)([kKMG])", text):
        exact = Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2]]
        return int(exact) if exact == int(exact) else float(exact)
    if re.fullmatch(r"[+-]?\d{1,4000}", text):
        return int(text)
    if re.fullmatch(r"[+-]?inf(inity)?", text, re.IGNORECASE):
        return float(text)
    with suppress(ValueError, SyntaxError):
        if re.fullmatch(r"[+-]?[\d.][\w.]*([+-]\d+)?", text) and type(number := ast.literal_eval(text)) in (int, float):
            return number
    return None
