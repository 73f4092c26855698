"""Calling an environment's `compute_reward` or `compute_terminated` on a batch, in whichever form it takes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from lightrl.aliases import Info
from lightrl.envs import simulators
from lightrl.errors import UsageError
from lightrl.replay.samples import nested

Function = Callable[..., object]


class Goals(NamedTuple):
    """The arguments, with a row for each step. `info` is by dotted key."""

    achieved: np.ndarray
    desired: np.ndarray
    info: Mapping[str, np.ndarray]

    def info_of(self, row: int) -> Info:
        return _nested({key: column[row] for key, column in self.info.items()})


def _row_by_row(function: Function, goals: Goals) -> object:
    return [function(goals.achieved[row], goals.desired[row], goals.info_of(row)) for row in range(len(goals.achieved))]


def _with_array_of_dicts(function: Function, goals: Goals) -> object:
    """As Stable-Baselines3 calls it."""
    return function(goals.achieved, goals.desired, np.array([goals.info_of(row) for row in range(len(goals.achieved))]))


def _with_dict_of_arrays(function: Function, goals: Goals) -> object:
    """As a vector environment does."""
    return function(goals.achieved, goals.desired, _nested(goals.info))


def _with_tensors(function: Function, goals: Goals) -> object:
    """As a simulator does."""
    device = simulators.device_in_use()
    achieved, desired = (torch.as_tensor(each, device=device) for each in goals[:2])
    info = {key: torch.as_tensor(column, device=device) for key, column in goals.info.items()}
    return function(achieved, desired, _nested(info))


_FORMS = _row_by_row, _with_dict_of_arrays, _with_array_of_dicts, _with_tensors


class GoalFunction:
    """Tries every form until the values vary. It then keeps the first for batches that agrees with single calls."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._form: Function | None = None

    def __call__(self, goals: Goals) -> np.ndarray:
        if self._form is not None:
            return self._in_form(self._form, goals)
        results: dict[Function, np.ndarray] = {}
        errors: list[Exception] = []
        for form in _FORMS:
            if results and form is _with_tensors:  # NumPy would take them, with warnings
                break
            try:
                results[form] = self._in_form(form, goals)
            except Exception as error:  # code for one form fails on another in any number of ways
                errors.append(error)
        if not results:
            for each in errors:
                if isinstance(each, KeyError) and each.args and isinstance(each.args[0], str):
                    raise UsageError(
                        f"{self.function.__name__} reads {each} from info. Name it in info_keys, with dots if it "
                        "is nested, as in 'costs.effort'."
                    ) from each
            raise errors[0]
        values = next(iter(results.values()))
        if np.ptp(values):
            agreeing = [form for form, each in results.items() if np.allclose(each, values, rtol=1e-6, atol=0)]
            self._form = next((form for form in agreeing if form is not _row_by_row), _row_by_row)
        return values

    def _in_form(self, form: Function, goals: Goals) -> np.ndarray:
        found = form(self.function, goals)
        values = np.asarray(found.numpy(force=True) if isinstance(found, torch.Tensor) else found, float).ravel()
        if len(values) != len(goals.achieved):
            raise UsageError(f"{self.function.__name__} must give one number for each goal.")
        return values


def _nested(entries: Mapping[str, object]) -> Info:
    """A dotted key is also there as it stands, since an environment's own may have a dot in it."""
    return dict(entries) | nested({tuple(key.split(".")): value for key, value in entries.items()})
