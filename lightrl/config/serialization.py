"""Settings as plain data that JSON and `torch.load(weights_only=True)` both accept, and back again.

Classes and functions are stored by name. Whatever has no importable name comes back as a `Missing`.
"""

import importlib
import inspect
import math
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath
from typing import Any, NoReturn

import numpy as np
from lightning_utilities import apply_to_collection

from lightrl.aliases import Plain
from lightrl.config import trust, user_code
from lightrl.config.configurable import Configurable
from lightrl.config.user_code import FILE_MODULE
from lightrl.errors import UsageError

_TRUST = "If you trust the run, let lightrl execute its copy of the recipe: add --trust (trust=True in Python)."


class Missing:
    """Stands in for the user's own code. It fails only when used, so a policy loads without its lr schedule."""

    def __init__(self, name: str, refusal: str | None = None, *, is_named: bool = True) -> None:
        self.name, self.refusal, self.is_named = name, refusal, is_named

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        if self.refusal is not None:
            raise UsageError(self.refusal)
        name = f"{self.name.partition(':')[2]} from its recipe" if self.name.startswith(FILE_MODULE) else self.name
        raise UsageError(f"This run uses {name}, which cannot be imported here. Make it importable. {_TRUST}")


def qualified_name(code: Any) -> str:
    """`module:Name`, through the public package for our own classes so that their files can move."""
    if code.__module__.startswith("lightrl."):
        for package in ("lightrl", ".".join(code.__module__.split(".")[:2])):
            if code.__name__ in getattr(importlib.import_module(package), "__all__", ()):
                return f"{package}:{code.__name__}"
    return f"{user_code.named_file_of(code) or code.__module__}:{code.__qualname__}"


def find(name: str) -> Any:
    """The class or function that `qualified_name` named, or a `Missing`."""
    module, _, path = name.rpartition(":")
    try:
        if module.endswith(".py"):
            return user_code.load_named(name)
        found: Any = trust.import_module(module)
        for attribute in path.split("."):
            found = getattr(found, attribute)
        trust.check_code(name, found)
    except trust.Untrusted as error:
        return Missing(name, str(error))
    except UsageError as error:
        return Missing(name, f"This run uses {name}. {error} If you trust the run, --trust uses its own copy.")
    except (ImportError, AttributeError):
        return Missing(name)
    return found


def encode(value: object) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, Missing) and value.refusal is not None and value.is_named:
        return {"$code": value.name}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if type(value) is list:
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {"$tuple": [encode(item) for item in value]}
    if type(value) is dict and all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": encode(value.tolist()), "dtype": value.dtype.name}
    if isinstance(value, Configurable):
        return {"$class": qualified_name(type(value)), "settings": encode(value.settings)}
    if type(value) is partial:
        return {"$partial": encode(value.func), "args": encode(list(value.args)), "keywords": encode(value.keywords)}
    if inspect.isclass(value) or inspect.isfunction(value):
        return {"$code": qualified_name(value)}
    return {"$opaque": value.name if isinstance(value, Missing) else f"an instance of {qualified_name(type(value))}"}


def decode(plain: Any) -> Any:
    """The inverse of `encode`. It imports what is named, and constructs nothing but `Configurable`s."""
    if isinstance(plain, list):
        return [decode(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if "$float" in plain:
        return float(plain["$float"])
    if "$tuple" in plain:
        return tuple(decode(plain["$tuple"]))
    if "$array" in plain:
        return np.array(decode(plain["$array"]), dtype=plain["dtype"])
    if "$opaque" in plain:
        refusal = f"This run uses {plain['$opaque']}, which has no name to be found by. {_TRUST}"
        return Missing(plain["$opaque"], refusal, is_named=False)
    if "$partial" in plain:
        return _decode_partial(plain)
    if "$code" in plain:
        return find(plain["$code"])
    if "$class" in plain:
        cls = find(plain["$class"])
        if not (inspect.isclass(cls) and issubclass(cls, Configurable)):
            return cls if isinstance(cls, Missing) else Missing(plain["$class"])
        return cls(**decode(plain["settings"]))
    return {key: decode(item) for key, item in plain.items()}


def _decode_partial(plain: Plain) -> Any:
    missing: list[Missing] = []
    code, args, keywords = decoded = [decode(plain[key]) for key in ("$partial", "args", "keywords")]
    apply_to_collection(decoded, Missing, missing.append)
    if missing:
        return Missing(as_text(plain), missing[0].refusal, is_named=False)
    try:
        trust.check_arguments(as_text(plain), code)
    except trust.Untrusted as error:
        return Missing(as_text(plain), str(error), is_named=False)
    return partial(code, *args, **keywords)


def as_source(plain: Any) -> str:
    """A Python expression for encoded settings that mention no user code. Names in it are fully dotted."""
    if isinstance(plain, list):
        return f"[{', '.join(map(as_source, plain))}]"
    if not isinstance(plain, dict):
        return repr(plain)
    if "$float" in plain:
        return f"float({plain['$float']!r})"
    if "$tuple" in plain:
        return f"({', '.join(map(as_source, plain['$tuple']))}{',' * (len(plain['$tuple']) == 1)})"
    if "$array" in plain:
        return f"numpy.array({as_source(plain['$array'])}, {plain['dtype']!r})"
    if "$code" in plain or "$class" in plain:
        name = (plain.get("$code") or plain["$class"]).replace(":", ".")
        arguments = ", ".join(f"{key}={as_source(value)}" for key, value in plain.get("settings", {}).items())
        return name if "$code" in plain else f"{name}({arguments})"
    return "{" + ", ".join(f"{key!r}: {as_source(value)}" for key, value in plain.items()) + "}"


def _marked(plain: object, *marks: str) -> Iterator[Plain]:
    """The entries of encoded settings, at any depth, that have one of these marks."""
    if isinstance(plain, dict) and plain.keys() & marks:
        yield plain
    if isinstance(plain, list | dict):
        for item in plain.values() if isinstance(plain, dict) else plain:
            yield from _marked(item, *marks)


def code_names(plain: object) -> list[str]:
    """Of the classes and functions in encoded settings."""
    marks = ("$class", "$code")
    return [each[mark] for each in _marked(plain, *marks) for mark in marks if mark in each]


def mentions_user_code(plain: object) -> bool:
    """Whether encoded settings hold anything that lightrl alone could not rebuild."""
    is_all_ours = all(name.startswith(("lightrl:", "lightrl.")) for name in code_names(plain))
    return not is_all_ours or any(_marked(plain, "$opaque", "$partial"))


def needs_trust(plain: object) -> bool:
    """Whether another process, which distrusts encoded settings as this one now does, could not rebuild them."""
    for name in code_names(plain):
        if name.startswith(("__main__:", FILE_MODULE)) or isinstance(find(name), Missing):
            return True
    return any(isinstance(decode(each), Missing) for each in _marked(plain, "$opaque", "$partial"))


def as_text(plain: object) -> str:
    """Encoded settings as a person would read them."""
    if isinstance(plain, list):
        return f"({', '.join(map(as_text, plain))})"
    if isinstance(plain, dict) and "$class" in plain:
        inner = ", ".join(f"{key}={as_text(each)}" for key, each in plain["settings"].items())
        return f"{plain['$class'].rpartition(':')[2]}({inner})"
    if isinstance(plain, dict) and "$partial" in plain:
        keywords = (f"{key}={as_text(each)}" for key, each in plain["keywords"].items())
        code = as_text(plain["$partial"]).rpartition(":")[2]
        return f"partial({', '.join([code, *map(as_text, plain['args']), *keywords])})"
    if isinstance(plain, dict) and (marked := [key for key in plain if key.startswith("$")]):
        return as_text(plain[marked[0]])
    if isinstance(plain, dict):
        return "{" + ", ".join(f"{key}: {as_text(each)}" for key, each in sorted(plain.items())) + "}"
    return str(int(plain) if isinstance(plain, float) and plain.is_integer() and abs(plain) < 1e15 else plain)


def is_default(owner: Configurable, name: str) -> bool:
    """Whether a setting has its default, given or not."""
    return name in owner._defaults and as_text(encode(owner.settings[name])) == as_text(encode(owner._defaults[name]))
