"""Names for the loosely typed values that cross between packages."""

from typing import Any, TypeAlias

Settings: TypeAlias = dict[str, Any]  # a constructor's keyword arguments
Plain: TypeAlias = dict[str, Any]  # of numbers, text, lists and dicts, as JSON holds them
StateDict: TypeAlias = dict[str, Any]  # what a part saves for a checkpoint
Results: TypeAlias = dict[str, Any]  # of an evaluation, such as `return_mean`
Info: TypeAlias = dict[str, Any]  # what an environment gives beside its observations
PolicyState: TypeAlias = dict[str, Any]  # what a policy carries from step to step, with a row for each environment
