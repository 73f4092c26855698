"""Declaring a setting in one line of a class: its name, its type, its default and its check."""

import inspect
from collections.abc import Callable
from dataclasses import Field, field, fields
from functools import partial
from typing import Any, TypeVar, dataclass_transform, get_args

Class = TypeVar("Class", bound=type)


def setting(
    default: object, check: Callable[..., object] | None = None, *bounds: object, fixed: bool = False, keep_as: str = ""
) -> Any:
    """A keyword of the constructor of a `Configurable` or a dataclass. Its checked value becomes an attribute.

    Args:
        check: is called with its name, its value and the `bounds`, but not for a None that its type allows.
        fixed: whether a resumed run must keep it, since a checkpoint would overwrite its effect.
        keep_as: the attribute's name, if not its own.
    """
    return field(default=default, metadata={"check": check, "bounds": bounds, "fixed": fixed, "keep_as": keep_as})


@dataclass_transform(kw_only_default=True, eq_default=False)
def has_settings(cls: Class) -> Class:
    """Shows a `Configurable`'s settings, and those of its bases, to editors and type checkers."""
    return cls


def check_settings(instance: Any) -> None:
    """For the `__post_init__` of a dataclass."""
    for declared in fields(instance):
        setattr(instance, declared.name, _checked(declared, getattr(instance, declared.name)))


def _checked(declared: Field, value: object) -> object:
    check = declared.metadata.get("check")
    if check is None or (value is None and type(None) in get_args(declared.type)):
        return value
    return check(declared.name, value, *declared.metadata["bounds"])


def add_constructor(cls: Any) -> None:
    """If the class declares settings. It passes the others to its bases, and ends with the class's own `_set_up`."""
    own = {name: each for name, each in vars(cls).items() if isinstance(each, Field) and "check" in each.metadata}
    parts = vars(cls).get("_parts", {})

    def constructor(self: Any, **settings: object) -> None:
        values = {
            each.metadata["keep_as"] or name: _checked(each, settings.pop(name, each.default))
            for name, each in own.items()
        }
        for name, part in parts.items():
            values[name] = part(**{each.name: settings.pop(each.name, each.default) for each in fields(part)})
        super(cls, self).__init__(**settings)
        for name, value in values.items():
            setattr(self, name, value)
        if "_set_up" in vars(cls):
            cls._set_up(self)

    if not own:
        return
    for name, each in own.items():
        each.name, each.type = name, cls.__annotations__[name]
        delattr(cls, name)
    first, *rest = inspect.signature(constructor).parameters.values()
    if super(cls, cls).__init__ is object.__init__:
        rest = []
    declared = [*own.values(), *(each for part in parts.values() for each in fields(part))]
    keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    named = [keyword(each.name, default=each.default, annotation=each.type) for each in declared]
    constructor.__signature__ = inspect.Signature([first, *named, *rest])  # type: ignore[attr-defined]
    constructor.__name__, constructor.__qualname__ = "__init__", f"{cls.__name__}.__init__"
    cls.__init__ = constructor
    cls._fixed_at_start = {each.name for each in declared if each.metadata.get("fixed")}
