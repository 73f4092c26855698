"""Sequence and Graph observations as arrays of one size: rows that are padded, with a leaf that marks the real ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete, Graph, Sequence, flatdim

from lightrl.errors import UsageError


class Limits(NamedTuple):
    max_elements: int = 64
    max_edges: int = 256


class Rows:
    """The elements of a sequence, or a graph's nodes or edges, as rows of floats in which indices are one-hot.

    Args:
        codec: an `ObservationCodec` of one element, or None for elements without features.
        setting: the name of the limit on their number.
    """

    def __init__(self, name: str, valid: str, codec: Any, limits: Limits, setting: str) -> None:
        self.name, self.valid, self.codec, self.setting = name, valid, codec, setting
        self.limit = getattr(limits, setting)
        self._kinds = {} if codec is None else codec.leaves
        self.width = sum(map(flatdim, self._kinds.values()))
        features = {name: Box(-np.inf, np.inf, (self.limit, self.width))} if self.width else {}
        self.leaves = features | {valid: Box(0.0, 1.0, (self.limit,))}

    def fill(self, leaves: dict[str, np.ndarray], row: int, elements: Any, count: int, **how: bool) -> None:
        if count > self.limit:
            raise UsageError(
                f"The observation has {count} {self.name}, and {self.setting} is {self.limit}. Raise that setting of "
                f"the algorithm, as in --set algorithm.{self.setting}={2 ** (count - 1).bit_length()}."
            )
        leaves[self.valid][row, :count] = 1
        if count and self.width:
            parts = self.codec.batch(elements, count, **how)
            parts = parts if isinstance(parts, dict) else {"": parts}
            columns = [_as_floats(parts[name].reshape(count, -1), kind) for name, kind in self._kinds.items()]
            leaves[self.name][row, :count] = np.concatenate(columns, 1)


class Padded:
    """A Sequence or a Graph in the observation.

    Attributes:
        rows: a sequence's elements, or a graph's nodes and then its edges.
        links: for a graph, the name of the [max_edges, 2] leaf that has each edge's source and target.
    """

    def __init__(self, name: str, space: Sequence | Graph, limits: Limits, codec_of: Callable[[Any], Any]) -> None:
        prefix, self.links = f"{name}." if name else "", None
        if isinstance(space, Sequence):
            self._is_stacked = space.stack
            kinds: list[Any] = [("elements", "valid", space.feature_space, "max_elements")]
        else:
            self.links = f"{prefix}edge_links"
            kinds = [
                ("nodes", "node_valid", space.node_space, "max_elements"),
                ("edges", "edge_valid", space.edge_space, "max_edges"),
            ]
        self.rows = [
            Rows(prefix + rows, prefix + valid, None if each is None else codec_of(each), limits, setting)
            for rows, valid, each, setting in kinds
        ]
        self.leaves = {key: leaf for rows in self.rows for key, leaf in rows.leaves.items()}
        if self.links:
            self.leaves[self.links] = Box(0.0, np.inf, (limits.max_edges, 2))

    def batch(self, values: Any, strict: bool) -> dict[str, np.ndarray]:
        """From one value for each environment."""
        leaves = {name: np.zeros((len(values), *leaf.shape), np.float32) for name, leaf in self.leaves.items()}
        for row, value in enumerate(values):
            if self.links:
                self._fill_graph(leaves, self.links, row, value, strict)
            else:
                count = _length(value) if self._is_stacked else len(value)
                self.rows[0].fill(leaves, row, value, count, listed=not self._is_stacked, strict=strict)
        return leaves

    def _fill_graph(self, leaves: dict[str, np.ndarray], name: str, row: int, graph: Any, strict: bool) -> None:
        nodes, edges, links = graph
        count, links = _length(nodes), np.asarray(() if links is None else links)
        if links.size and (links.shape[1:] != (2,) or links.min() < 0 or links.max() >= count):
            raise UsageError(
                f"The observation {name} must be [edges, 2] numbers of its {count} nodes, got shape {links.shape} "
                f"with numbers from {links.min()} to {links.max()}."
            )
        self.rows[0].fill(leaves, row, nodes, count, strict=strict)
        self.rows[1].fill(leaves, row, edges, links.size // 2, strict=strict)
        leaves[name][row, : links.size // 2] = links.reshape(-1, 2)


def _length(stacked: Any) -> int:
    while isinstance(stacked, dict | tuple) and stacked:
        stacked = next(iter(stacked.values() if isinstance(stacked, dict) else stacked))
    return len(stacked)


def _as_floats(values: np.ndarray, space: Any) -> np.ndarray:
    if isinstance(space, Box):
        return values
    choices = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
    return np.concatenate([values[:, [part]] == np.arange(count) for part, count in enumerate(choices)], 1)
