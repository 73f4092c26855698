"""Sampling in proportion to priorities. torchrl's tree is a C++ extension that loads only beside some torch builds."""

import numpy as np


class SumTree:
    """A binary tree in an array: node i has children 2i and 2i + 1, and holds their sum. All operations are batched."""

    def __init__(self, size: int) -> None:
        self._depth = max(size - 1, 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._sums = np.zeros(2 * self._first_leaf)

    @property
    def total(self) -> float:
        return float(self._sums[1])

    def __getitem__(self, leaves: np.ndarray) -> np.ndarray:
        return self._sums[leaves + self._first_leaf]

    def __setitem__(self, leaves: np.ndarray, priorities: np.ndarray) -> None:
        nodes = leaves + self._first_leaf
        self._sums[nodes] = priorities
        for _ in range(self._depth):
            nodes = nodes >> 1
            self._sums[nodes] = self._sums[2 * nodes] + self._sums[2 * nodes + 1]  # not by differences, which drift

    def find(self, amounts: np.ndarray) -> np.ndarray:
        """The leaf in which each amount of the running total falls. Never one of priority 0, whatever the rounding."""
        nodes = np.ones(len(amounts), np.int64)
        for _ in range(self._depth):
            left = self._sums[2 * nodes]
            go_right = (amounts >= left) & (self._sums[2 * nodes + 1] > 0)
            amounts = amounts - left * go_right
            nodes = 2 * nodes + go_right
        return nodes - self._first_leaf
