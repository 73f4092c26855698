"""This process's open simulators. Some can be made only once, so the first of a run is kept, and outlives the run."""

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from lightrl.envs.batched import BatchedEnv
from lightrl.envs.layers import all_layers_of
from lightrl.errors import UsageError
from lightrl.runtime import notes


class Stated(NamedTuple):
    """What the user has said of a simulator. None leaves it to the evidence. `Env` explains them."""

    bootstrap_success: bool | None = None
    stagger_episodes: bool | None = None
    single_instance: bool | None = None


class Plan(NamedTuple):
    """What a simulator is to be made with if it is first made only for a look at its spaces."""

    num_envs: int = 1
    seed: int = 0
    device: Any = None
    has_privileged_keys: bool = False
    notices: list[str] | None = None  # takes what is inferred of the environment


class InUse(UsageError):
    """The simulator is in the middle of training's episodes, and there is no second one."""

    def __init__(self, simulator: Any) -> None:
        super().__init__(
            "The simulator is in use for training, and to play on it would disturb that. Wait until the run has ended, "
            "or, if a second one can be made, give its Env single_instance=False."
        )
        self.simulator = simulator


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
def planned(plan: Plan) -> Iterator[None]:
    token = _plan.set(plan)
    try:
        yield
    finally:
        _plan.reset(token)


def plan() -> Plan:
    return _plan.get() or Plan()


def device_in_use() -> Any:
    return _in_use[0][1].device if _in_use else None


def end_training() -> None:
    for _, simulator in _in_use:
        simulator.is_training = False


def refuse_one_in_use(made: Any) -> None:
    """A function may give the same simulator at each call."""
    for _, simulator in _in_use:
        if simulator.layers()[-1] is all_layers_of(made)[-1]:
            raise InUse(simulator)


def shared(key: Any, make: Callable[[], BatchedEnv]) -> BatchedEnv:
    """The simulator of this key if it is open and free, and otherwise whatever `make` gives."""
    for known, simulator in _in_use:
        if known == key:
            return _second(simulator, make) if simulator.is_training else simulator
    try:
        made = make()
    except Exception as error:
        if _in_use:
            error.add_note("A simulator is already open. If it allows no second one, leave out eval_env.")
        if not _earlier or isinstance(error, UsageError):
            raise
        if same := [each for each in _earlier if each[0] == key]:
            notes.warn("simulator", f"The simulator cannot be made again ({error}), so the earlier one is used.")
            _earlier.remove(same[0])
            (made := same[0][1]).undo_changes()
        else:
            _shut_down(_earlier)
            made = make()
    if made.spaces.on_device:
        _earlier[:] = [each for each in _earlier if each[1].layers()[-1] is not made.layers()[-1]]
        _shut_down(_earlier)
        _in_use.append((key, made))
    return made


def _second(first: Any, make: Callable[[], Any]) -> BatchedEnv:
    if first.dialect.is_single:
        raise InUse(first)
    try:
        second = make()
    except Exception as error:  # each simulator refuses in its own way
        if first.dialect.stated.single_instance is False:
            raise UsageError(f"single_instance is False, but a second simulator cannot be made ({error}).") from error
        first.dialect.stated = first.dialect.stated._replace(single_instance=True)
        raise InUse(first) from error
    second.is_kept = False
    return second


@atexit.register
def close_all() -> None:
    _shut_down(_earlier)
    _shut_down(_in_use)


def _shut_down(simulators: list[tuple[Any, Any]]) -> None:
    while simulators:
        with suppress(Exception):
            simulators.pop()[1].shut_down()
