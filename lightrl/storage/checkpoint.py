"""A checkpoint: Lightning's dictionary, with one entry of ours. It holds tensors and plain values only."""

import io
from collections import OrderedDict
from dataclasses import dataclass, field, fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightrl.aliases import Plain, StateDict
from lightrl.errors import UsageError
from lightrl.storage import files, layout, migrations

KEY = "lightrl"
_ALWAYS_LOADS = (type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter)


class Damaged(UsageError):
    """A file that cannot be read as a checkpoint."""


@dataclass
class Checkpoint:
    """Attributes:
    algorithm, env: their classes and settings, encoded.
    env_package: the package to import so that the environment's id is registered.
    spaces, clock: as plain values.
    frozen: what has been frozen or thawed since building: by `now`, and by when the optimisers were made (`at_start`).
    experiment: an `Experiment` as plain values, which format 1 lacked.
    run: what only resuming needs: the `seed`, the `seconds` so far, each part's state, and each learner's.
    networks: the network settings that were in force, encoded.
    first_given: the names of the method's settings that were given when the run began.
    lightning: the whole dictionary, with the weights and the optimisers.
    """

    algorithm: Plain
    env: Plain
    env_package: str | None
    spaces: Plain
    clock: dict[str, int]
    frozen: Plain
    experiment: Plain | None
    run: Plain
    networks: Plain = field(default_factory=dict)
    first_given: list[str] = field(default_factory=list)
    lightning: StateDict = field(default_factory=dict)
    path: Path = Path()

    @property
    def weights(self) -> StateDict:
        return self.lightning["state_dict"]

    def add_to(self, lightning: StateDict) -> None:
        ours = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in ("lightning", "path")}
        lightning[KEY] = {"format_version": layout.FORMAT_VERSION, **ours}


def read(path: Path) -> Checkpoint:
    """Reading executes nothing."""
    elsewhere = f"Try another file from the run's {layout.CHECKPOINTS} folder."
    if not files.is_whole(path):
        raise Damaged(f"{path} is damaged or is not a checkpoint. {elsewhere}")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler and the storage loader each fail in their own way
        raise Damaged(
            f"{path} is not a checkpoint that lightrl can open: {_cause(path, error)}. {elsewhere}"
        ) from error
    if not isinstance(content, dict) or KEY not in content:
        raise UsageError(f"{path} was not written by lightrl. Give a run folder or one of its .ckpt files.")
    layout.check_version(content[KEY], path)
    migrations.upgrade_checkpoint(content)
    ours = {name: value for name, value in content[KEY].items() if name != "format_version"}
    return Checkpoint(**ours, lightning=content, path=path)


def _cause(path: Path, error: Exception) -> str:
    try:
        return (
            f"it holds a {torch.serialization.get_unsafe_globals_in_checkpoint(path)[0]}, which only pickle could load"
        )
    except Exception:  # it is some other zip file
        return type(error).__name__


def read_newest_whole(path: Path) -> tuple[Checkpoint, list[str]]:
    """The checkpoint, and what to tell the user. A damaged last.ckpt gives way to the newest other."""
    try:
        return read(path), []
    except Damaged:
        whole: list[Checkpoint] = []
        numbered = sorted(path.parent.glob("frames-*.ckpt"), reverse=True)
        for others in (numbered, [path.with_name(layout.BEST)]) if path.name == layout.LAST else ():
            whole += map(read, islice(filter(files.is_whole, others), 1))
        if not whole:
            raise
    newest = max(whole, key=lambda each: each.clock["frames"])
    used = f"{newest.path.name}, of frame {newest.clock['frames']:,}"
    return newest, [f"last.ckpt is damaged or missing, so {used}, is used."]


def copy_without_environments(source: Path, target: Path) -> None:
    content = torch.load(source, weights_only=True)
    for learner in content[KEY]["run"]["learners"]:
        learner["source"] = {"collectors": None}
    files.write_tensors(target, content)


def make_loadable(lightning: StateDict) -> list[str]:
    """Turns NumPy's numbers into Python's, and takes out each entry that would not load. Returns what was wrong."""
    problems: list[str] = []
    if "hyper_parameters" in lightning:  # from save_hyperparameters; our own entry has them all
        lightning["hyper_parameters"] = {
            name: each for name, each in lightning["hyper_parameters"].items() if _loads(each)
        }
    for key in list(lightning):
        is_split = key in ("callbacks", "state_dict")  # each callback's state and each weight stands alone
        holder = lightning[key] if is_split else lightning
        for name in list(holder) if is_split else [key]:
            found: list[str] = []
            holder[name] = _plain(holder[name], str(name), found)
            if found:
                del holder[name]
                problems.append(found[0])
    return problems


def _plain(value: Any, where: str, problems: list[str]) -> Any:
    kind = type(value)
    if kind in _ALWAYS_LOADS:
        return value
    if isinstance(value, np.generic) and type(value.item()) in _ALWAYS_LOADS:
        return value.item()
    if kind in (dict, OrderedDict):
        return kind(
            (_plain(key, where, problems), _plain(item, f"{where}[{key!r}]", problems)) for key, item in value.items()
        )
    if kind in (list, tuple):
        return kind(
            each if type(each) in _ALWAYS_LOADS else _plain(each, f"{where}[{i}]", problems)
            for i, each in enumerate(value)
        )
    if not _loads(value):
        problems.append(f"{where} is a {kind.__module__}.{kind.__qualname__}")
    return value


def _loads(value: object) -> bool:
    try:
        file = io.BytesIO()
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception:  # pickling and unpickling each fail in their own way
        return False
    return True
