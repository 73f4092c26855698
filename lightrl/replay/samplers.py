"""Which of the stored steps an update learns from."""

import pickle
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from lightrl.aliases import StateDict
from lightrl.config import checks, unpickling
from lightrl.replay.storage import Storage
from lightrl.replay.sum_tree import SumTree

_PRIORITY_FLOOR = 1e-6


class Sampler:
    """A subclass defines `draw`. Its numbers, arrays, tensors and containers of those are saved with the run.

    Attributes:
        storage: what it draws from.
        rng: the NumPy generator to draw with, so that runs repeat and resume.
    """

    storage: Storage
    rng: np.random.Generator

    def attach(self, storage: Storage, rng: np.random.Generator) -> None:
        self.storage, self.rng = storage, rng
        self._as_made = {name: pickle.dumps(value) for name, value in self._values().items() if np.isscalar(value)}

    def draw(self, count: int) -> np.ndarray:
        """The [count] slots of one update, among `storage.held_slots()`."""
        raise NotImplementedError

    def weights(self, slots: np.ndarray, importance_exponent: float) -> np.ndarray | None:
        """By how much each drawn sample's loss counts, if not equally."""
        return None

    def on_add(self, slots: np.ndarray) -> None:
        """New steps have been stored in these [N] slots."""

    def on_errors(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """An update has found these [count] absolute errors for the samples from these slots."""

    @property
    def uses_errors(self) -> bool:
        return type(self).on_errors is not Sampler.on_errors

    @property
    def uses_importance(self) -> bool:
        return type(self).weights is not Sampler.weights

    def save(self, *, whole: bool) -> StateDict:
        """Its entries in a part of the replay's file. A number that it never changed is a setting, and is left out."""
        values = self._values()
        for name, as_made in self._as_made.items():
            if name in values and pickle.dumps(values[name]) == as_made:
                del values[name]
        pickled = torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)
        return {"sampler": type(self).__name__, "sampler_state": pickled}

    def load(self, parts: Sequence[StateDict]) -> bool:
        """Takes them oldest first, once the storage is loaded. Returns whether they held its state."""
        is_own = parts[-1].get("sampler") == type(self).__name__
        if is_own:
            vars(self).update(unpickling.loads(parts[-1]["sampler_state"].numpy()))
        return is_own

    def _values(self) -> StateDict:
        return {name: value for name, value in vars(self).items() if name != "_as_made" and _is_data(value)}


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple | set | deque | dict):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    is_tensor = type(value) is torch.Tensor  # a parameter belongs to a network
    return value is None or is_tensor or np.isscalar(value) or isinstance(value, np.ndarray)


class UniformSampler(Sampler):
    """Every stored step has the same chance."""

    def draw(self, count: int) -> np.ndarray:
        if self.storage.num_envs == 1:  # the same numbers, in fewer calls
            return self.rng.integers(min(self.storage.written.item(), self.storage.length), size=count)
        sizes = self.storage.sizes
        ends = sizes.cumsum()
        drawn = self.rng.integers(ends[-1], size=count)
        envs = ends.searchsorted(drawn, side="right")
        return envs * self.storage.length + drawn - (ends - sizes)[envs]

    def draw_ahead(self, count: int, written: np.ndarray) -> np.ndarray:
        """[K, count], what K draws would give when every environment has `written` these [K] numbers of steps."""
        sizes, length = np.minimum(written, self.storage.length)[:, None], self.storage.length
        drawn = self.rng.integers(sizes * self.storage.num_envs, size=(len(sizes), count))
        return drawn + drawn // sizes * (length - sizes)


class PrioritizedSampler(Sampler):
    """Draws in proportion to a power of each step's latest error (Schaul et al. 2016). New steps get the highest.

    Args:
        exponent: that power; 0 is uniform.
    """

    def __init__(self, exponent: float = 0.6) -> None:
        self.exponent, self.top_priority = checks.fraction("exponent", exponent), 1.0

    def attach(self, storage: Storage, rng: np.random.Generator) -> None:
        super().attach(storage, rng)
        self.tree = SumTree(storage.capacity)
        self._changed = np.zeros(storage.capacity, bool)  # since the last part

    def draw(self, count: int) -> np.ndarray:
        return self.tree.find((np.arange(count) + self.rng.random(count)) * (self.tree.total / count))

    def weights(self, slots: np.ndarray, importance_exponent: float) -> np.ndarray:
        priorities = self.tree[slots]
        return (priorities.min() / priorities) ** importance_exponent

    def on_add(self, slots: np.ndarray) -> None:
        self._set(slots, self.top_priority * self.storage.read("weight", slots))

    def on_errors(self, slots: np.ndarray, errors: np.ndarray) -> None:
        priorities = (errors + _PRIORITY_FLOOR) ** self.exponent
        self._set(slots, priorities)
        self.top_priority = max(self.top_priority, float(priorities.max()))

    def _set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.tree[slots], self._changed[slots] = priorities, True

    def save(self, *, whole: bool) -> StateDict:
        slots = self.storage.held_slots() if whole else np.flatnonzero(self._changed)
        self._changed[:] = False
        priorities = {"top": self.top_priority, "priorities": torch.from_numpy(self.tree[slots])}
        return super().save(whole=whole) | priorities | ({} if whole else {"slots": torch.from_numpy(slots)})

    def load(self, parts: Sequence[StateDict]) -> bool:
        if any(part.get("priorities") is None for part in parts):
            return False
        super().load(parts)
        self.top_priority = parts[-1]["top"]
        for part in parts:
            slots = part["slots"].numpy() if "slots" in part else self.storage.held_slots(part["store"]["written"])
            if len(slots):
                self.tree[slots] = part["priorities"].numpy()
        return True

    def _values(self) -> StateDict:
        return {name: value for name, value in super()._values().items() if name != "_changed"}
