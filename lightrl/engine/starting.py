"""Starting a run from another's weights."""

from pathlib import Path

from lightrl.algorithms.base import Algorithm
from lightrl.config import serialization, trust
from lightrl.envs.spaces import Spaces
from lightrl.storage import layout
from lightrl.storage.checkpoint import read_newest_whole

_SHAPES_OF_POLICIES = (
    *("hidden", "activation", "core", "core_size", "core_inputs", "encoder"),
    *("normalize_observations", "frame_stack", "time_aware", "image_layout"),
)


def adopt_networks(run: Path | None, algorithm: Algorithm) -> list[str]:
    """A method that goes on from an offline one takes its network settings, but for those that it was given."""
    if run is None or algorithm.spaces is not None:
        return []
    stored = read_newest_whole(layout.find_checkpoint(run))[0]
    if not stored.env["$class"].endswith(":Dataset"):
        return []
    theirs = {name: each for name, each in stored.algorithm["settings"].items() if name in _SHAPES_OF_POLICIES}
    actions = Spaces.from_plain(stored.spaces).actions
    theirs["squash_mean"] = bool(actions.floats and actions.bounded)
    with trust.distrusting(run):
        adopted = {
            name: serialization.decode(value)
            for name, value in theirs.items()
            if name in algorithm._defaults.keys() - algorithm._given.keys()
            and value != serialization.encode(algorithm._defaults[name])
        }
    if not adopted:
        return []
    algorithm._reconstruct(**adopted)
    taken = ", ".join(f"{name}={each}" for name, each in adopted.items())
    return [f"These settings were taken from {run}, so that its weights can be used: {taken}."]


def start_from(run: Path, algorithm: Algorithm) -> list[str]:
    stored, notices = read_newest_whole(layout.find_checkpoint(run))
    unfit, left_over = algorithm.start_from(stored.weights)
    notices.append(f"Starting from the weights that {run} had after {stored.clock['frames']:,} frames.")
    if unfit:
        notices.append(f"These did not fit, and start afresh: {', '.join(unfit)}.")
    return notices + [f"These have no place here, and are left out: {', '.join(left_over)}."] * bool(left_over)
