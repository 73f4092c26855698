"""What every kind of environment gives, as arrays or as tensors. Ended episodes restart in the same step."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter, setitem
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from lightrl.envs.spaces import Tree

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
Nested = TypeVar("Nested")  # arrays or tensors in dicts and named tuples
Metrics: TypeAlias = dict[str, Any]  # a task's own, of one episode: numbers, or lists of numbers


class Observation(NamedTuple):
    """What the agent is shown in each row."""

    values: Tree  # [N, ...]
    mask: Tree = None  # [N, options], if the environment gives one


class Step(NamedTuple, Generic[Array]):
    """A step of N rows.

    Attributes:
        observation: what to act on next, which is a new episode's first observation where one ended.
        final_observation: where the action led, which is the true last observation where an episode ended.
        valid: false for a row that spent the step resetting, and ignored its action. None if all are valid.
        has_final: false where an episode ended and the environment did not say what it reached. `final_observation`
            then repeats what was acted on. None if it always says.
        info: by each of `info_keys`, a value or None for each row.
        metrics: by row, for the episodes that ended.
        learner_signal: the reward and the termination to learn from, if they are not the task's own.
        cut: the rows that were truncated to stagger them. Their episodes are not reported, and are not in `metrics`.
    """

    observation: Observation
    final_observation: Observation
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array | None = None
    has_final: Array | None = None
    info: Mapping[str, list[object]] = {}
    metrics: Mapping[int, Metrics] = {}
    learner_signal: tuple[Array, Array] | None = None
    cut: Sequence[int] = ()


def map_tree(function: Callable[..., object], tree: Tree, *others: Tree) -> Tree:
    """Calls `function` with the arrays or tensors at each place. Anything else in `tree`, such as None, stays."""
    if hasattr(tree, "shape"):
        return function(tree, *others)
    if isinstance(tree, dict):
        return {key: map_tree(function, each, *[other[key] for other in others]) for key, each in tree.items()}
    if not hasattr(tree, "_fields"):
        return tree
    fields = zip(tree, *others, strict=True)
    return type(tree)(*[None if each[0] is None else map_tree(function, *each) for each in fields])


def take_rows(tree: Nested, rows: Tree) -> Nested:
    return map_tree(itemgetter(rows), tree)


def write_rows(tree: Nested, rows: Tree, part: Nested) -> None:
    """`part` has just that many rows."""
    map_tree(lambda whole, some: setitem(whole, rows, some), tree, part)


def with_rows(tree: Nested, rows: Tree, part: Nested) -> Nested:
    """As `write_rows`, on a copy of the arrays."""

    def put(whole: np.ndarray, some: np.ndarray) -> np.ndarray:
        whole = whole.copy()
        whole[rows] = some
        return whole

    return map_tree(put, tree, part)


def where_rows(rows: "Tensor", chosen: Nested, other: Nested) -> Nested:
    """The tensors of `chosen` where `rows`, which has their leading shape, is true."""

    def where(ours: "Tensor", theirs: "Tensor") -> "Tensor":
        return ours.where(rows.view(*rows.shape, *[1] * (ours.ndim - rows.ndim)), theirs)

    return map_tree(where, chosen, other)
