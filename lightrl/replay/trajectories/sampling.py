"""Trajectory buffers for IMPALA: the rules by which each is drawn from and overwritten."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from lightrl.config import checks
from lightrl.config.configurable import Configurable
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Linear, Rate, check_rate, value_at
from lightrl.config.serialization import Missing
from lightrl.errors import UsageError
from lightrl.functional.distances import DISTANCES, feature_distance


@dataclass(frozen=True)
class Stored:
    """What a rule sees of its buffer. `len` of it is the number of slots in use, at least 1.

    Attributes:
        uses: for each slot, 1 when it was written and 1 more for each batch that it has entered.
        newest: the slot written last.
        rng: the generator to draw from, so that runs repeat and resume.
        progress: of the run, from 0 to 1.
        read: gives the [len(slots), T] trajectories in these slots.
        present_features: gives the [N, T, F] features of trajectories under the present weights.
    """

    uses: np.ndarray
    newest: int
    rng: np.random.Generator
    progress: float
    read: Callable[[Sequence[int] | np.ndarray], TensorDict]
    present_features: Callable[[TensorDict], Tensor]

    def __len__(self) -> int:
        return len(self.uses)

    def distinct(self, count: int) -> np.ndarray:
        """That many different slots at random, or all if there are fewer."""
        return self.rng.choice(len(self), min(count, len(self)), replace=False)


@has_settings
class UniformReplay(Configurable):
    """Draws uniformly and overwrites the oldest. For a rule of your own, override `choose` or `evict`.

    Args:
        share: of each batch.
        buffer_size: the frames that it holds.
        elite_insertion: overwrite the most drifted of this many random trajectories instead.
        distance: between features: "norm", "cosine" or "kl".
        p: the order of the norm.
    """

    share: float = setting(0.5, checks.positive, 1.0)
    buffer_size: int = setting(20_000, checks.whole)
    elite_insertion: int | None = setting(None, checks.whole)
    distance: str = setting("norm", checks.one_of, DISTANCES)
    p: float = setting(2.0, checks.positive)

    @property
    def needs_features(self) -> bool:
        """Whether actors must record `features`, as `drift` needs."""
        return self.elite_insertion is not None

    def choose(self, stored: Stored, count: int) -> Sequence[int] | np.ndarray:
        """`count` slots for a batch. They may repeat."""
        return stored.rng.integers(len(stored), size=count)

    def evict(self, stored: Stored) -> int:
        """The slot of a full buffer that a new trajectory takes."""
        if self.elite_insertion is None:
            return (stored.newest + 1) % len(stored)
        slots = stored.distinct(self.elite_insertion)
        return int(slots[self.drift(stored, slots).argmax()])

    def drift(self, stored: Stored, slots: np.ndarray) -> np.ndarray:
        """How far each trajectory's features have moved since it was played."""
        batch = stored.read(slots)
        return feature_distance(stored.present_features(batch), batch["features"], self.distance, p=self.p).numpy()


@has_settings
class EliteReplay(UniformReplay):
    """Prefers trajectories whose features have drifted least, after parralplex/elite_buffer_vtrace.

    Args:
        strategy: of the candidates, sorted by distance, take 1: the nearest; 2: the nearest of each of equal groups;
            3: the least used; 4: the least used of each group. Ties in use go to the nearer.
        oversampling: candidates scored for each trajectory drawn. At 1 or less the draw is uniform.
    """

    strategy: int = setting(3, checks.whole, 1, 4)
    oversampling: Rate = setting(Linear(6, 1), check_rate)

    @property
    def needs_features(self) -> bool:
        return True

    def choose(self, stored: Stored, count: int) -> Sequence[int] | np.ndarray:
        oversampling = value_at(self.oversampling, stored.progress)
        if oversampling <= 1:
            return super().choose(stored, count)
        slots = stored.distinct(int(oversampling * count))
        return slots[pick(self.score(stored, slots), stored.uses[slots], count, self.strategy)]

    def score(self, stored: Stored, slots: np.ndarray) -> np.ndarray:
        """A distance for each candidate: the smaller, the better."""
        return self.drift(stored, slots)


class AttentiveReplay(EliteReplay):
    """Prefers trajectories that resemble the agent's latest state (Sun et al. 2020). Settings as in `EliteReplay`."""

    @property
    def needs_features(self) -> bool:
        return self.elite_insertion is not None

    def score(self, stored: Stored, slots: np.ndarray) -> np.ndarray:
        features = stored.present_features(stored.read([*slots, stored.newest]))
        candidates, latest = features[:-1], features[-1, -1]
        return feature_distance(candidates, latest.expand_as(candidates), self.distance, p=self.p).numpy()


def pick(distance: np.ndarray, uses: np.ndarray, count: int, strategy: int) -> np.ndarray:
    """The indices of `count` candidates, which repeat only if there are fewer than that."""
    nearest = np.argsort(distance, kind="stable")
    if strategy == 1 or len(nearest) < count:
        return np.resize(nearest, count)
    if strategy == 3:
        return nearest[np.argsort(uses[nearest], kind="stable")[:count]]
    groups = nearest[: len(nearest) // count * count].reshape(count, -1)
    return groups[:, 0] if strategy == 2 else groups[np.arange(count), uses[groups].argmin(1)]


_BY_NAME = {"uniform": UniformReplay, "attentive": AttentiveReplay, "elite": EliteReplay}


def as_buffers(name: str, replay: object) -> tuple[UniformReplay, ...]:
    """A rule whose class cannot be imported is left out, since the policy loads without it."""
    given = [each for each in checks.several(replay) if not isinstance(each, Missing)]
    buffers = [_BY_NAME[checks.one_of(name, each, _BY_NAME)]() if isinstance(each, str) else each for each in given]
    if not all(isinstance(buffer, UniformReplay) for buffer in buffers):
        raise UsageError(f"{name} must be a buffer such as EliteReplay(), a list of them or a name, got {replay!r}.")
    return tuple(buffers)
