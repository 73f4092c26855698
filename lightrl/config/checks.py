"""Checks for constructor arguments. Each returns the value in its proper type, or says what is allowed."""

import inspect
import math
import re
import reprlib
import sys
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from lightrl.errors import UsageError, suggest
from lightrl.runtime import machine, text

LONGEST_HISTORY = 100_000  # steps that are stacked, summed or unrolled at once


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """A finite number from `low` to `high`, inclusive."""
    if not (_is_finite(value) and low <= value <= high):
        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of {low:g} or more" if low > -math.inf else ""
        raise UsageError(f"{name} must be a number{bounds}, got {value!r}.")
    return float(value)


def fraction(name: str, value: object) -> float:
    return number(name, value, 0.0, 1.0)


def positive(name: str, value: Any, high: float = math.inf) -> float:
    if not (_is_finite(value) and value > 0):
        raise UsageError(f"{name} must be a number above 0, got {value!r}.")
    return number(name, value, high=high)


def whole(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """A whole number; 1e6 counts as one."""
    if not (_is_finite(value) and value == int(value) and value >= low):
        raise UsageError(f"{name} must be a whole number of {low} or more, got {reprlib.repr(value)}.")
    if value > high:
        raise UsageError(f"{name} can be at most {high:,}, got {reprlib.repr(value)}. Lower it.")
    return int(value)


def names(name: str, value: object) -> tuple[str, ...]:
    if not all(isinstance(each, str) and each for each in several(value)):
        raise UsageError(f"{name} must be names, such as ('a', 'b'), got {value!r}.")
    return tuple(dict.fromkeys(several(value)))


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def one_of(name: str, value: Any, options: Iterable[str]) -> str:
    options = list(options)
    if value not in options:
        raise UsageError(f"{name} cannot be {value!r}. {suggest(str(value), options)}")
    return value


def maker(name: str, value: object, argument: str, options: Iterable[str] = ()) -> Any:
    """One of the `options`, or a class or a function that makes a part from this `argument`."""
    if isinstance(value, str) and options:
        one_of(name, value, options)
    elif not callable(value) or (hasattr(value, "state_dict") and not inspect.isclass(value)):
        given = repr(value) if isinstance(value, str | int | float) else f"an instance of {type(value).__name__}"
        raise UsageError(
            f"{name} must be a class or a function that takes {argument}, or its name as file.py:Class, not {given}."
        )
    return value


def takes(name: str, make: Any, argument: str) -> None:
    """Refuses a class or a function that cannot be called with that one argument."""
    try:
        inspect.signature(make).bind(argument)
    except TypeError as error:
        raise UsageError(f"{name} must take one argument, {argument}: {error}.") from None
    except ValueError:  # it shows no signature
        pass


def device(setting: str, name: object) -> str:
    """Only the spelling: a recipe for a GPU must still load where there is none."""
    name = str(name)
    return name if re.fullmatch(r"cuda:\d+", name) else one_of(setting, name, ("cpu", "auto", "gpu", "cuda", "mps"))


def path(name: str, value: object) -> Path:
    return Path(str(value)).expanduser()


def each(name: str, values: object, check: Callable[..., object], *bounds: object) -> tuple[Any, ...]:
    return tuple(check(f"Each entry of {name}", value, *bounds) for value in several(values))


def auto_or(name: str, value: object, check: Callable[..., object], *bounds: object) -> object:
    return value if value == "auto" else check(name, value, *bounds)


def fits_in_memory(what: str, byte_count: int, remedy: str) -> None:
    if byte_count > (total := machine.total_memory()):
        raise UsageError(
            f"{what} would take {text.size(byte_count)}, and this machine has {text.size(total)}. {remedy}"
        )


def can_use_backend(backend: str, ray_address: str | None) -> None:
    if ray_address is not None and backend != "ray":
        raise UsageError("ray_address needs backend='ray'.")
    if backend == "ray":
        installed("backend='ray'", "ray", "ray")


def installed(what: str, extra: str, *packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise UsageError(f"{what} needs lightrl's {extra} extra. Install it with: pip install {' '.join(packages)}")


def several(value: object) -> tuple[Any, ...]:
    """A tuple from a list, a lone item or None, since `--set algorithm.hidden=64` means (64,)."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _is_finite(value: Any) -> bool:
    if isinstance(value, int):  # which may be too large for a float
        return not isinstance(value, bool) and abs(value) <= sys.float_info.max
    return isinstance(value, Real) and math.isfinite(value)
