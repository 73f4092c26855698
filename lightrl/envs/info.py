"""Reading what an environment's `info` reports: an episode's metrics, and the entries that a method asks for."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

import numpy as np

from lightrl.envs.step import Metrics
from lightrl.runtime import notes

InfoMapping: TypeAlias = Mapping[str, Any]  # an `info` that is only read
SUCCESS_KEYS = ("success", "is_success")


def entry(info: Any, key: str) -> object:
    """What a dotted key leads to, or None."""
    head, _, rest = key.partition(".")
    if not hasattr(info, "keys"):
        return None
    return info[key] if key in info else entry(info.get(head), rest) if rest else None


def entries(infos: Sequence[InfoMapping], keys: Sequence[str]) -> dict[str, list[object]]:
    """By key, a copy of each environment's value, or None where it has none."""
    return {key: [copy.copy(entry(info, key)) for info in infos] for key in keys}


def episode_metrics(info: InfoMapping) -> Metrics:
    """The numbers, or lists of numbers, that an episode's last info reports under `metrics` and as its success."""
    if not info:
        return {}
    reported = dict(info["metrics"]) if isinstance(info.get("metrics"), Mapping) else {}
    for key in filter(info.__contains__, SUCCESS_KEYS):
        reported["success"] = info[key]
    if isinstance(recorded := info.get("episode"), Mapping) and "r" in recorded:  # by RecordEpisodeStatistics
        reported.setdefault("recorded_return", np.sum(recorded["r"]))
    metrics: Metrics = {}
    for name, value in reported.items():
        try:
            if isinstance(value, Number) or np.asarray(value).dtype.kind in "biuf":
                metrics[str(name)] = np.asarray(value, float).ravel().tolist() if np.ndim(value) else float(value)
        except (ValueError, RuntimeError):
            notes.warn(
                f"metric {name}", f"The metric {name!r} is neither a number nor a list of numbers, and is left out."
            )
    return metrics


def info_of(info: InfoMapping, row: int, keys: Sequence[str]) -> InfoMapping:
    """One row's share of these entries of a vector environment's info, where `_key` marks the rows that have `key`."""

    def share(value: Any) -> object:
        if isinstance(value, Mapping):
            return info_of(value, row, [key for key in value if not key.startswith("_")])
        return value[row] if isinstance(value, list | tuple) or getattr(value, "shape", ()) != () else value

    present = (key for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][row]))
    return {key: share(info[key]) for key in present}
