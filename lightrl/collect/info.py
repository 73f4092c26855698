"""From the entries of `info` that a method asked for to arrays of one shape."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightrl.envs.info import InfoMapping, entries
from lightrl.errors import UsageError
from lightrl.runtime import notes

_PATIENCE = 1000  # steps of each environment


class InfoColumns:
    """A key's shape is that which it has in the first rollout, or a number's if it is missing there."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.keys, self.unseen = keys, set(keys)

    def stack(self, key: str, steps: Sequence[Sequence[Any]], rows: int) -> np.ndarray:
        """[rows, len(steps), ...] floats, with 0 for None."""
        given = [
            (row, time, each) for time, step in enumerate(steps) for row, each in enumerate(step) if each is not None
        ]
        arrays = [_numbers(key, value) for *_, value in given]
        column = np.zeros((rows, len(steps), *self.shape_of(key, [each.shape for each in arrays])), np.float32)
        for (row, time, _), array in zip(given, arrays, strict=True):
            column[row, time] = array
        return column

    def read(self, infos: Sequence[InfoMapping]) -> dict[str, np.ndarray]:
        """[len(infos), ...] floats for each key."""
        return {key: self.stack(key, [values], len(infos))[:, 0] for key, values in entries(infos, self.keys).items()}

    def shape_of(self, key: str, found: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """Takes the shapes of the key's values in one rollout."""
        shape = self.shapes.setdefault(key, found[0] if found else ())
        if others := set(found) - {shape}:
            raise UsageError(
                f"info[{key!r}] has the shape {others.pop()}, and {shape} was expected. Give an array one shape, and "
                "give it from the first step on."
            )
        if found:
            self.unseen.discard(key)
        return shape

    def report_unseen(self, steps: int, *, has_had_its_chance: bool) -> None:
        for key in sorted(self.unseen) if steps and (has_had_its_chance or steps >= _PATIENCE) else ():
            notes.warn(
                f"info {key}",
                f"info_keys names {key!r}, which has not come in the first {steps:,} steps. It is 0 until it comes.",
            )
            self.unseen.remove(key)


def _numbers(key: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError:  # rows of unequal length
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        remedy = (
            f"Name an entry of it, as in '{key}.name'." if isinstance(value, dict) else "Leave it out of info_keys."
        )
        raise UsageError(f"info[{key!r}] must be a number or an array of numbers, got {reprlib.repr(value)}. {remedy}")
    return array
