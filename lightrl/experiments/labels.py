"""Names that are fit to print. Settings on different tasks that have the same label count as one method."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lightrl.experiments.results import Group, differing, split
from lightrl.storage.experiment import without_digests

_MOST_SETTINGS = 3  # in a label


def task_label(task: str) -> str:
    return re.sub(r"^[^(]*\.py:", "", without_digests(task))


def label_methods(groups: Sequence[Group]) -> None:
    """A method is an algorithm, with those of its settings that tell it from itself on any one task."""
    telling: dict[str, dict[str, None]] = defaultdict(dict)
    for rivals in split(groups, lambda group: (group.settings["algorithm"], *group.conditions.items())):
        telling[rivals[0].settings["algorithm"]] |= dict.fromkeys(differing([each.settings for each in rivals]))

    def identity(group: Group) -> tuple[str | None, ...]:
        return group.settings["algorithm"], *map(group.settings.get, telling[group.settings["algorithm"]])

    methods, taken = split(groups, identity), set()
    for number, method in enumerate(methods, 1):
        first = method[0]
        algorithm, keys = without_digests(first.settings["algorithm"]), telling[first.settings["algorithm"]]
        chosen = [key for key in keys if len(keys) <= _MOST_SETTINGS or key not in first.runs[0].experiment.defaults]
        settings = [f"{key.partition('.')[2] or key}={without_digests(first.settings.get(key, '-'))}" for key in chosen]
        own = first.name if len(method) == 1 else _own_folder(method, groups) if len(methods) > 1 else None
        if own is None or (_is_generated(own, algorithm, first) and len(settings) <= _MOST_SETTINGS):
            own = ", ".join([algorithm, *settings[:_MOST_SETTINGS]])
        taken.add(label := f"{own} ({number})" if own in taken else own)
        for group in method:
            group.label = label


def _own_folder(method: list[Group], groups: Sequence[Group]) -> str | None:
    """The name of a folder that holds this method's runs and no others."""
    common = Path(os.path.commonpath([run.folder for group in method for run in group.runs]))
    others = (group.runs[0].folder for group in groups if group not in method)
    return None if any(each.is_relative_to(common) for each in others) else common.name


def _is_generated(name: str, algorithm: str, group: Group) -> bool:
    """By a sweep, a run or a report, and so says no more than a label would."""
    task = re.split(r"\W", task_label(group.training_task).rpartition("/")[2])[0].lower()
    is_of_run = name.lower().startswith(algorithm.lower()) and (len(name) == len(algorithm) or task in name.lower())
    return is_of_run or bool(re.search(r"\w=", name))
