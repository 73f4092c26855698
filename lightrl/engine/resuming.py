"""What a resumed run takes from its checkpoint, and what it must leave because the experiment has changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from lightrl.algorithms.base import Algorithm
from lightrl.aliases import Settings
from lightrl.config import checks, serialization
from lightrl.errors import UsageError
from lightrl.optim.optimizers import Optimization
from lightrl.storage import checkpoint, layout
from lightrl.storage.checkpoint import Checkpoint
from lightrl.storage.experiment import Difference, Experiment


@dataclass
class Resumption:
    checkpoint: Checkpoint
    notices: list[str]
    differences: list[Difference] = field(default_factory=list)
    is_scored_otherwise: bool = False

    @classmethod
    def read(cls, path: Path) -> "Resumption":
        return cls(*checkpoint.read_newest_whole(path))

    @property
    def is_other_task(self) -> bool:
        return any(each.is_task for each in self.differences)

    @property
    def scores_compare(self) -> bool:
        return not self.is_scored_otherwise and not any(each.is_task or each.is_code for each in self.differences)

    def engine_settings(self) -> Settings:
        folder = layout.run_folder_of(self.checkpoint.path)
        settings = {} if folder is None else layout.read_config(folder)["engine"]["settings"]
        eval_env = settings.pop("eval_env", None)
        if not serialization.mentions_user_code(eval_env):  # which would be the old code
            settings["eval_env"] = serialization.decode(eval_env)
        return settings | {"seed": self.checkpoint.run["seed"]}

    def keep_settings(self, algorithm: Algorithm) -> None:
        """A setting that is not given keeps its stored value, whatever the default has become."""
        stored = self.checkpoint.algorithm
        if algorithm.spaces is not None or stored["$class"].rpartition(":")[2] != type(algorithm).__qualname__:
            return
        kept = {
            name: serialization.decode(value)
            for name, value in stored["settings"].items()
            if name in algorithm._defaults.keys() - algorithm._given.keys()
            and value != serialization.encode(algorithm._defaults[name])
            and not serialization.mentions_user_code(value)  # which would be the old code
        }
        if kept:
            algorithm._reconstruct(**kept)

    def compare(self, experiment: Experiment) -> Experiment:
        """Finds the differences, and returns what the run is from here on."""
        stored = self.checkpoint
        earlier = Experiment.stored(stored.experiment, stored.algorithm, stored.env)
        self.differences = experiment.differences(earlier)
        return experiment.continuing(earlier, stored.clock["frames"])

    def describe_differences(self) -> str:
        return "; ".join(map(str, self.differences))

    def consequences(self) -> list[str]:
        if not self.differences:
            return []
        notice = f"The run goes on with changes: {self.describe_differences()}."
        if not self.scores_compare:
            notice += " Its best score starts afresh."
        if self.is_other_task:
            notice += " The environments start new episodes, and any replay starts empty."
        return [notice]


def refuse_changes_without_effect(algorithm: Algorithm, seed: int, stored: Checkpoint) -> None:
    before = _fixed_values(algorithm, serialization.decode(stored.algorithm["settings"]), stored.run["seed"])
    for name, value in _fixed_values(algorithm, algorithm.settings, seed).items():
        if _comparable(value) != _comparable(before[name]):
            raise UsageError(
                f"{name} cannot change on resuming: the run's is {before[name]!r}. Start a new run for that."
            )


def _fixed_values(algorithm: Algorithm, settings: Settings, seed: int) -> Settings:
    settings = algorithm._defaults | settings  # a run may be older than a setting
    values = {"seed": seed} | Optimization.fixed_at_start(settings)
    for declared in map(vars, type(algorithm).__mro__):
        values |= {name: settings.get(name) for name in sorted(declared.get("_fixed_at_start", ()))}
        for name in declared.get("_stays_on_or_off", ()):
            values[f"Whether there is a {name}"] = settings.get(name) is not None
    return values


def _comparable(value: object) -> object:
    """A list, a tuple, an array and a lone item mean the same."""
    if isinstance(value, Mapping):
        return {str(name): _comparable(each) for name, each in value.items()}
    return checks.several(value.tolist() if isinstance(value, np.ndarray | Tensor) else value)
