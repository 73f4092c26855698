"""Objects that remember their constructor arguments, so that they can be saved, shown and rebuilt with changes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from lightrl.errors import UsageError, suggest

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class SettingError(UsageError, TypeError):
    """An argument that the constructor does not take."""


class Configurable:
    """Records the arguments of every `__init__` in a subclass's chain, with no help from the subclass."""

    _given: dict[str, Any]
    _defaults: dict[str, Any]
    _fixed: set[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]
        # help() and editors then show the inherited settings in place of **settings.
        named = sorted(_parameters(cls)[0].values(), key=lambda parameter: parameter.kind)
        if not _parameters(cls)[1]:
            cls.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]

    @property
    def settings(self) -> dict[str, Any]:
        """Every constructor argument, defaults included."""
        return {**vars(self).get("_defaults", {}), **vars(self).get("_given", {})}

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in vars(self).get("_given", {}).items())
        return f"{type(self).__name__}({given})"

    def replace(self, **changes: Any) -> Self:
        """A fresh object built from the same arguments, with these changed."""
        fixed = [name for name in changes if name in vars(self).get("_fixed", ())]
        try:
            return type(self)(**{**vars(self).get("_given", {}), **changes})
        except TypeError as error:
            if fixed and "multiple values" in str(error):
                raise SettingError(
                    f"{type(self).__name__} fixes {fixed[0]!r} in its constructor; edit it there."
                ) from None
            raise

    def _reconstruct(self, **more: Any) -> None:
        """Runs the constructor again with more arguments, on this object, since its owner holds on to it."""
        given = vars(self).pop("_given", {})
        type(self).__init__(self, **given | more)


def _parameters(cls: type) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters reached by following ** up the constructors, and whether the last takes any name."""
    found: dict[str, inspect.Parameter] = {}
    takes_any = False
    for base in cls.__mro__:
        if "__init__" not in vars(base) or not issubclass(base, Configurable):
            continue
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        for parameter in parameters:
            if parameter.kind in _NAMED and parameter.name not in found:
                found[parameter.name] = parameter.replace(kind=parameter.KEYWORD_ONLY) if takes_any else parameter
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        if not takes_any:
            break
    return found, takes_any


def _recording(init: Callable[..., None]) -> Callable[..., None]:
    parameters = list(inspect.signature(init).parameters.values())[1:]
    positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    @functools.wraps(init)
    def recording_init(self: Configurable, *args: Any, **kwargs: Any) -> None:
        state = vars(self)  # nn.Module refuses some attributes before its own __init__
        passed = {**dict(zip(positional, args, strict=False)), **kwargs}
        if "_given" not in state:
            cls = type(self)
            known, takes_any = _parameters(cls)
            if len(args) > len(positional):
                raise SettingError(f"{cls.__name__} takes its settings by name, as in {cls.__name__}(name=value).")
            for name in kwargs:
                if name not in known and not takes_any:
                    raise SettingError(f"{cls.__name__} has no setting {name!r}. {suggest(name, known)}")
            defaults = {name: each.default for name, each in known.items() if each.default is not each.empty}
            state.update(_given=passed, _defaults=defaults, _fixed=set(), _declared=set(passed))
        # What a subclass passes up on its own authority is not an argument of the finished object.
        for name in passed.keys() - state["_declared"]:
            state["_fixed"].add(name)
            state["_defaults"].pop(name, None)
        state["_declared"].update(parameter.name for parameter in parameters)
        init(self, *args, **kwargs)

    return recording_init
