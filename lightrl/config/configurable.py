"""Objects that remember their constructor arguments, so that they can be saved, shown and rebuilt with changes."""

import functools
import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, Self

from lightrl.aliases import Settings
from lightrl.config import documentation
from lightrl.config.fields import add_constructor
from lightrl.config.hints import suggest_setting
from lightrl.errors import UsageError

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class SettingError(UsageError, TypeError):
    """An argument that the constructor does not take."""


class ShortHelp(ABCMeta):
    """`help` shows what `dir` lists of a class, which for a LightningModule would be some 2,700 lines."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **kwargs: Any) -> "ShortHelp":
        home = {"__module__": sys._getframe(1).f_globals.get("__name__")}  # or one made by `type` would be abc's
        return super().__new__(cls, name, bases, home | namespace, **kwargs)

    def __dir__(cls) -> list[str]:
        return [name for name in vars(cls) if not name.startswith("_")]


class Configurable:
    """Records the arguments of every `__init__` in a subclass's chain, with no help from the subclass."""

    default_settings: ClassVar[Mapping[str, Any]] = {}  # the defaults of inherited settings that a class changes
    _parts: ClassVar[Mapping[str, type]] = {}  # by attribute, dataclasses whose fields are among its settings
    _without: ClassVar[tuple[str, ...]] = ()  # inherited settings that it does not have

    _given: Settings
    _defaults: Settings
    _fixed: set[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        add_constructor(cls)
        if "__init__" in vars(cls):
            cls.__init__ = _recording(cls)  # type: ignore[method-assign]
        known, takes_any = _parameters(cls)
        if not takes_any:  # help() and editors then show the inherited settings in place of **settings
            named = sorted(known.values(), key=lambda parameter: parameter.kind)
            cls.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
            _refuse_unknown(cls, vars(cls).get("default_settings", {}), known)
        _explain_inherited(cls, known)

    @classmethod
    def _load_named(cls, settings: Settings) -> Settings:
        """The settings, with the user's code in place of any text that names it."""
        return settings

    @property
    def settings(self) -> Settings:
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


def _refuse_unknown(cls: type, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise SettingError(f"{cls.__name__} has no setting {name!r}. {suggest_setting(name, known)}")


def _own_parameters(cls: type) -> list[inspect.Parameter]:
    return list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]


def _changed_defaults(cls: type, declarer: type) -> Settings:
    """Those that `cls` and its bases, as far as `declarer`, set in `default_settings`."""
    classes = cls.__mro__[: cls.__mro__.index(declarer) + 1]
    return {name: value for each in classes[::-1] for name, value in vars(each).get("default_settings", {}).items()}


def _parameters(cls: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters reached by following ** up the constructors, and whether the last takes any name."""
    found: dict[str, inspect.Parameter] = {}
    declarers = [base for base in cls.__mro__ if "__init__" in vars(base) and issubclass(base, Configurable)]
    # A class that uses its family's constructor as it is still takes them all, as its stored runs need.
    remover = next(base for base in cls.__mro__ if "_without" in vars(base))
    without, takes_any = () if declarers and declarers[0] in remover.__mro__[1:] else cls._without, False
    for base in declarers:
        parameters, defaults = _own_parameters(base), _changed_defaults(cls, base)
        for each in parameters:
            if each.kind in _NAMED and each.name not in found and not (takes_any and each.name in without):
                kind = each.KEYWORD_ONLY if takes_any else each.kind
                found[each.name] = each.replace(kind=kind, default=defaults.get(each.name, each.default))
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        if not takes_any:
            break
    return found, takes_any


def _explain_inherited(cls: type, names: Mapping[str, Any]) -> None:
    own, known = documentation.split(cls.__doc__)[1], dict[str, str]()
    for source in reversed((cls, *vars(cls).get("_parts", {}).values(), *cls.__bases__)):
        known |= documentation.split(source.__doc__)[1]
    meanings = {name: known[name] for name in names if name in known}
    if meanings.keys() - own.keys() or issubclass(type(cls), ShortHelp):
        defaults = {name: repr(each.default) for name, each in names.items() if each.default is not each.empty}
        cls.__doc__ = documentation.with_settings(cls.__doc__, meanings | own, defaults)


def _recording(declarer: type) -> Callable[..., None]:
    init, parameters = vars(declarer)["__init__"], _own_parameters(declarer)
    names = {parameter.name for parameter in parameters}
    positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    @functools.wraps(init)
    def recording_init(self: Configurable, *args: Any, **kwargs: Any) -> None:
        state, cls = vars(self), type(self)  # nn.Module refuses some attributes before its own __init__
        kwargs = cls._load_named(kwargs)
        passed = {**dict(zip(positional, args, strict=False)), **kwargs}
        if "_given" not in state:
            known, takes_any = _parameters(cls)
            if len(args) > len(positional):
                hint = suggest_setting("env", ()) if str(args[0]).endswith("Policy") else ""
                raise SettingError(
                    f"{cls.__name__} takes its settings by name, as in {cls.__name__}(name=value). {hint}".strip()
                )
            if not takes_any:
                _refuse_unknown(cls, kwargs, known)
            defaults = {name: each.default for name, each in known.items() if each.default is not each.empty}
            state.update(_given=passed, _defaults=defaults, _fixed=set(), _declared=set(passed))
        elif not parameters:  # the last of the chain
            _refuse_unknown(cls, kwargs, state["_defaults"])
        # What a subclass passes up on its own authority is not an argument of the finished object.
        for name in passed.keys() - state["_declared"]:
            state["_fixed"].add(name)
            state["_defaults"].pop(name, None)
        state["_declared"].update(names)
        changed = _changed_defaults(cls, declarer) if declarer in cls.__mro__ else {}
        changed = {name: value for name, value in changed.items() if name in names and name not in passed}
        init(self, *args, **kwargs, **cls._load_named(changed))

    return recording_init
