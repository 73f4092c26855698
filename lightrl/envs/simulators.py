"""This process's open simulators. Some can be made only once, so a run shares one, and it outlives the run."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from lightrl.envs.batched import BatchedEnv
from lightrl.runtime import notes


class Plan(NamedTuple):
    num_envs: int = 1
    seed: int = 0
    device: Any = None


_in_use: list[tuple[Any, Any]] = []  # each with the key of what made it
_earlier: list[tuple[Any, Any]] = []
_is_in_run: ContextVar[bool] = ContextVar("is_in_run", default=False)
_plan: ContextVar[Plan | None] = ContextVar("plan", default=None)


@contextmanager
def one_of_each() -> Iterator[None]:
    """Around a run or an evaluation. It starts with new simulators, if new ones can be made."""
    if not _is_in_run.get():
        _earlier.extend(_in_use)
        _in_use.clear()
    token = _is_in_run.set(True)
    try:
        yield
    finally:
        _is_in_run.reset(token)


@contextmanager
def planned(num_envs: int, seed: int, device: Any) -> Iterator[None]:
    """What a simulator is to be made with if it is first made only for a look at its spaces."""
    token = _plan.set(Plan(num_envs, seed, device))
    try:
        yield
    finally:
        _plan.reset(token)


def plan() -> Plan:
    return _plan.get() or Plan()


def device_in_use() -> Any:
    return _in_use[0][1].device if _in_use else None


def shared(key: Any, make: Callable[[], BatchedEnv]) -> BatchedEnv:
    """The simulator of this key if one is in use, and otherwise whatever `make` gives."""
    for known, simulator in _in_use:
        if known == key:
            return simulator
    try:
        made = make()
    except Exception as error:
        if not _earlier:
            raise
        if same := [each for each in _earlier if each[0] == key]:
            notes.warn("simulator", f"The simulator cannot be made again ({error}), so the earlier one is used.")
            _earlier.remove(same[0])
            (made := same[0][1]).undo_changes()
        else:
            _shut_down(_earlier)
            made = make()
    if made.spaces.on_device:
        _shut_down(_earlier)
        _in_use.append((key, made))
    return made


@atexit.register
def close_all() -> None:
    _shut_down(_earlier)
    _shut_down(_in_use)


def _shut_down(simulators: list[tuple[Any, Any]]) -> None:
    while simulators:
        with suppress(Exception):
            simulators.pop()[1].shut_down()
