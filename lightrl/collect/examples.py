"""Sources of batches that have no environment: shuffled examples, and draws from a data set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.collect.source import CollectedBatch, Setup, Source
from lightrl.distributed import collectives
from lightrl.runtime.seeding import derive_seed


class ShuffledExamples(Source):
    """The clock alone says where it is, so there is nothing to save. Several learners divide each step's examples."""

    def __init__(self, examples: torch.Tensor, batch_size: int, description: str, setup: Setup) -> None:
        self.examples, self.batch_size, self.description = examples, batch_size, description
        self.clock, self.seed = setup.clock, setup.seed
        self._epoch = -1

    def describe(self, setup: Setup) -> tuple[str, str]:
        return "data", self.description

    def start(self, state: Any = None) -> None:
        self.seed = collectives.gather(self.seed)[0]

    def fetch(self) -> CollectedBatch:
        epoch, position = divmod(self.clock.frames, len(self.examples))
        if epoch != self._epoch:
            rng = np.random.default_rng(derive_seed(self.seed, "order", epoch))
            self._epoch, self._order = epoch, torch.from_numpy(rng.permutation(len(self.examples)))
        step = self._order[position : position + self.batch_size * collectives.world_size]
        own = step[collectives.rank :: collectives.world_size]
        rows = own if len(own) else step  # every learner must take the step
        return CollectedBatch(TensorDict({"example": self.examples[rows]}, [len(rows)]), len(own))


@dataclass
class Draws(Source):
    """Samples for up to `at_once` updates of so many `frames`. They follow from the clock, so nothing need be saved."""

    draw: Callable[[list[np.random.Generator]], TensorDict]
    frames: int
    at_once: int
    description: str
    setup: Setup

    def describe(self, setup: Setup) -> tuple[str, str]:
        return "data", self.description

    def fetch(self) -> CollectedBatch:
        clock, each = self.setup.clock, self.frames * self.setup.learners
        first = clock.frames // each
        updates = min(self.at_once - first % self.at_once, -(-(clock.budget - clock.frames) // each))
        # A generator for each update, so that its sample is the same wherever a budget cuts the group.
        rngs = [np.random.default_rng([self.setup.seed, first + n]) for n in range(max(updates, 1))]
        return CollectedBatch(self.draw(rngs), len(rngs) * self.frames)
