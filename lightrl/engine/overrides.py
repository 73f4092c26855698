"""Refuses what a user's class defines in vain: a misnamed hook, or an override that its method never calls."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from types import CodeType
from typing import Any

from lightrl.algorithms.hooks import Hooks
from lightrl.config import origins
from lightrl.config.configurable import Configurable
from lightrl.errors import UsageError

# Only their own class calls these, so its code shows whether it does.
_OVERRIDES = (
    *("loss", "policy_loss", "value_loss", "actor_loss", "td_loss", "reward", "annotate", "learn"),
    *("add_targets", "bootstrap_values", "targets", "td_target", "next_values", "next_value", "next_action"),
    *("action_value", "bootstrap", "update_targets", "actor_parameters"),
    *("make_head", "make_critic", "make_policy", "make_replay", "values", "explore", "best", "squash"),
)
_ENTRIES = ("build", "update", "inspect", "configure_optimizers", "training_step", "choose", "initial_state", "draw")
# What other libraries call the same thing, or the nearest thing.
_MEANT = {
    "on_step": "on_rollout",
    "on_rollout_end": "on_rollout",
    "on_episode_end": "on_episode",
    "on_training_start": "on_start",
    "init_callback": "on_start",
    "on_training_end": "on_finish",
    "on_end": "on_finish",
    "on_eval": "on_evaluation",
    "on_log": "on_metrics",
    "on_save": "on_checkpoint",
    "compute_loss": "loss",
    "next_value": "td_target",
    "critic_loss": "loss",
    "train_step": "learn",
    "setup_model": "build",
}


def refuse_unused_code(parts: Sequence[object]) -> None:
    """`parts` are those of one run, which may call each other's methods."""
    for part in parts:
        own = [cls for cls in type(part).__mro__ if origins.is_own(cls)]
        others = (cls for other in parts if other is not part for cls in type(other).__mro__ if origins.is_own(cls))
        called = {name for cls in others for each in vars(cls).values() for name in _names_in(each)}
        for cls in own:
            for name, value in vars(cls).items():
                if inspect.isfunction(value):
                    _check_method(type(part), cls, name, called)
                elif isinstance(part, Configurable) and name in part._defaults.keys() - part._given.keys():
                    _check_attribute(part, cls, name)


def _check_method(kind: type, cls: type, name: str, called: set[str]) -> None:
    if not _is_doubtful(kind, name) or name in _reached(kind, called):
        return
    meant = _meant(kind, name)
    hint = f"Did you mean {meant}?" if meant else "The manual's page on your own algorithm lists what to override."
    raise UsageError(
        f"{cls.__name__} defines {name}, which nothing in {kind.__name__} calls, so it would have no effect. {hint} "
        "If it is for your own use, give it another name."
    )


def _check_attribute(part: Configurable, cls: type, name: str) -> None:
    value = vars(cls)[name]
    is_plain = isinstance(value, bool | int | float | str | tuple | list | Configurable)
    if is_plain and value != part.settings[name] and vars(part).get(name) != value:
        raise UsageError(
            f"{cls.__name__}.{name} would have no effect, since {name} is a setting. Write it as "
            f"default_settings = {{{name!r}: {value!r}}}."
        )


def _is_doubtful(kind: type, name: str) -> bool:
    """Whether it looks meant for lightrl to call, and is not simply called from outside."""
    definers = [cls for cls in kind.__mro__ if name in vars(cls)]
    if name in _OVERRIDES:
        takes_input = len(inspect.signature(vars(definers[0])[name]).parameters) > 1
        return takes_input or len(definers) > 1
    if not all(map(origins.is_own, definers)) or name in vars(Hooks) or name.startswith("__"):
        return False
    bare = name.lstrip("_")
    return bare.startswith("on_") or _meant(kind, name, cutoff=0.88) is not None


def _meant(kind: type, name: str, cutoff: float = 0.6) -> str | None:
    theirs = {each for cls in kind.__mro__ if not origins.is_own(cls) for each in vars(cls)}
    options = [each for each in theirs - {name} if each in (*_OVERRIDES, *_ENTRIES) or each.startswith("on_")]
    bare = name.lstrip("_")
    if _MEANT.get(bare) in (*options, *vars(Hooks)):
        return _MEANT[bare]
    return None if name in theirs else next(iter(get_close_matches(bare, sorted(options), 1, cutoff)), None)


def _reached(kind: type, called: set[str]) -> set[str]:
    """The names that the class's code can get to, from those that are called from outside."""
    names = {name for cls in kind.__mro__ for name in vars(cls)}
    is_private = {name for name in names if name.startswith("_") and not name.endswith("__")}
    waiting = {name for name in names - is_private if not _may_be_unused(kind, name)} | (called & names)
    shipped = {name for cls in kind.__mro__ if not origins.is_own(cls) for name in vars(cls)}
    reached: set[str] = set()
    while waiting:
        name = waiting.pop()
        reached.add(name)
        for cls in (cls for cls in kind.__mro__ if name in vars(cls)):
            mentioned = set(_names_in(vars(cls)[name]))
            waiting |= (mentioned & (names if origins.is_own(cls) else shipped)) - reached
            if name not in mentioned:  # it does not call super()
                break
    return reached


def _may_be_unused(kind: type, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(kind, name, None)) and _is_doubtful(kind, name)


def _names_in(member: Any) -> Iterator[str]:
    """Those that a method or a property mentions, and that the plain functions which it calls do."""
    function: Callable[..., Any] = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))
    if inspect.isfunction(function):
        for name in _mentions(function.__code__):
            yield name
            if inspect.isfunction(helper := function.__globals__.get(name)) and origins.is_own(helper):
                yield from _mentions(helper.__code__)


def _mentions(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentions(constant)
