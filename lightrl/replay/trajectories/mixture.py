"""Batches of trajectories, joined in fixed shares from a queue of fresh ones and any number of buffers."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import lcm

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.aliases import StateDict
from lightrl.config import checks
from lightrl.errors import UsageError
from lightrl.replay.trajectories import records
from lightrl.replay.trajectories.sampling import Stored, UniformReplay
from lightrl.runtime import machine, text
from lightrl.runtime.clock import Clock

Features = Callable[[TensorDict], Tensor]


def check_shares(buffers: Sequence[UniformReplay], trajectories: int) -> None:
    shares = [Fraction(buffer.share).limit_denominator(1000) for buffer in buffers]
    if sum(shares) > 1:
        raise UsageError(f"The shares of the replay buffers add up to {float(sum(shares)):g}. Keep them within 1.")
    if trajectories % (unit := lcm(*(share.denominator for share in shares))) or not all(shares):
        raise UsageError(
            f"A batch of {trajectories} trajectories cannot be cut into the replay buffers' shares. Make "
            f"batch_size / rollout_steps a multiple of {unit}, or change the shares."
        )


@dataclass
class _Ring:
    rule: UniformReplay
    count: int  # in each batch
    needed: int  # before learning starts
    uses: np.ndarray  # as long as its capacity
    records: list[bytes] = field(default_factory=list)
    newest: int = 0
    saved_in: dict[int, int] = field(default_factory=dict)  # by slot, the part that holds its record, if any does
    saved_uses: np.ndarray | int = 0


class Mixture:
    """Every new trajectory goes to the queue and to every buffer. The queue gives each to one batch.

    A batch has a rollout's keys but `collector`, and `replayed`, which is true in the rows from buffers.
    Buffers are in the host's memory. Without any, a simulator's trajectories wait on its device.
    """

    def __init__(
        self,
        buffers: Sequence[UniformReplay],
        *,
        trajectories: int,
        steps: int,
        warmup_frames: int | None,
        compress: bool,
        seed: int,
        clock: Clock,
    ) -> None:
        self.steps, self.compress, self.clock = steps, compress and bool(buffers), clock
        self.rings = []
        for rule in buffers:
            capacity = max(rule.buffer_size // steps, 1)
            checks.fits_in_memory("The index of replay", 64 * capacity, "Lower buffer_size.")
            needed = max(capacity // 5, 10 * trajectories) if warmup_frames is None else warmup_frames // steps
            count = round(rule.share * trajectories)
            self.rings.append(_Ring(rule, count, min(max(needed, 1), capacity), np.zeros(capacity, np.int64)))
        self.fresh = trajectories - sum(ring.count for ring in self.rings)
        self._pace = self.fresh or trajectories  # new trajectories for each update
        self.queue: deque[bytes] = deque()
        self._queue_on_device: TensorDict | None = None  # once there is one, `queue` stays empty
        self.rng = np.random.default_rng(seed)
        self._codec: records.Codec | None = None
        self._part_sizes: dict[int, int] = {}  # in records

    def add(self, rollout: TensorDict, features: Features) -> None:
        is_first = self._codec is None
        self._codec = self._codec or records.Codec.of(rollout, self.compress)
        is_on_device = rollout.device is not None and rollout.device.type != "cpu"
        if not self.rings and (is_on_device or self._queue_on_device is not None):
            return self._add_on_device(rollout.exclude("collector"))
        packed = self._codec.pack(rollout)
        if is_first:
            self._refuse_unless_it_fits(sum(map(len, packed)) // len(packed))
        for record in packed:
            self.queue.append(record)
            for ring in self.rings:
                if len(ring.records) < len(ring.uses):
                    ring.newest = len(ring.records)
                    ring.records.append(record)
                else:
                    ring.newest = ring.rule.evict(self._view(ring, features))
                    ring.records[ring.newest] = record
                ring.uses[ring.newest] = 1
                ring.saved_in.pop(ring.newest, None)

    def _add_on_device(self, rollout: TensorDict) -> None:
        waiting = self._queue_on_device
        if waiting is None:
            waiting = rollout[:0]
        if self.queue:  # of a resumed run, or from workers on the CPU
            keys = rollout.keys(include_nested=True, leaves_only=True)
            waiting = self._unpack(self.queue).select(*keys).to(rollout.device)
            self.queue.clear()
        self._queue_on_device = torch.cat([waiting, rollout.to(waiting.device)])

    def batches(self, features: Features) -> Iterator[TensorDict]:
        """As many as the queue allows. While the buffers fill there are none, and its oldest are dropped."""
        while self._queue_on_device is not None and len(self._queue_on_device) >= self.fresh:
            batch, self._queue_on_device = self._queue_on_device[: self.fresh], self._queue_on_device[self.fresh :]
            yield batch.set("replayed", torch.zeros_like(batch["is_init"]))
        while len(self.queue) >= self._pace:
            chosen = [self.queue.popleft() for _ in range(self._pace)][: self.fresh]
            if any(len(ring.records) < ring.needed for ring in self.rings):
                continue
            for ring in self.rings:
                chosen += [ring.records[slot] for slot in self._draw(ring, features)]
            batch = self._unpack(chosen)
            batch["replayed"] = (torch.arange(len(chosen)) >= self.fresh)[:, None].expand(batch.shape)
            yield batch

    def take_part(self, number: int, *, whole: bool) -> tuple[StateDict, list[int]]:
        """What is new since the last part, and the numbers of the earlier parts that hold the rest."""
        oldest = min((part for ring in self.rings for part in ring.saved_in.values()), default=number)
        needed = {part: size for part, size in self._part_sizes.items() if part >= oldest}
        # A buffer that keeps some old trajectories for ever would keep every part since.
        if whole or sum(needed.values()) > 3 * sum(len(ring.records) for ring in self.rings):
            needed = {}
        rings: list[StateDict] = []
        for ring in self.rings:
            if not needed:
                ring.saved_in, ring.saved_uses = {}, 0
            slots = [slot for slot in range(len(ring.records)) if slot not in ring.saved_in]
            used = np.union1d(np.flatnonzero(ring.uses != ring.saved_uses), slots).astype(np.int64)
            saved: StateDict = {"capacity": len(ring.uses), "newest": ring.newest, "slots": slots}
            saved["records"] = records.join([ring.records[slot] for slot in slots])
            saved["used"], saved["uses"] = torch.from_numpy(used), torch.from_numpy(ring.uses[used])
            rings.append(saved)
            ring.saved_in |= dict.fromkeys(slots, number)
            ring.saved_uses = ring.uses.copy()
        self._part_sizes = needed | {number: sum(len(ring["slots"]) for ring in rings)}
        codec = self._codec and (self._codec.layout, self.steps, self.compress)
        queue = list(self.queue)
        if self._codec and self._queue_on_device is not None and len(self._queue_on_device):
            queue = self._codec.pack(self._queue_on_device)
        part = {"codec": codec, "queue": records.join(queue), "rings": rings, "rng": self.rng.bit_generator.state}
        return part, list(needed)

    def load_parts(self, parts: dict[int, StateDict]) -> None:
        """Takes them by number, oldest first. Format 1 had one, which names no slots since it holds all."""
        state = parts[max(parts)]
        capacities = [saved.get("capacity", len(saved["uses"])) for saved in state["rings"]]
        steps = state["codec"][1] if state["codec"] else self.steps
        if capacities != [len(ring.uses) for ring in self.rings] or steps != self.steps:
            raise UsageError("rollout_steps and the replay buffers' sizes cannot change on resuming. Start a new run.")
        self._codec = state["codec"] and records.Codec(*state["codec"])
        self.queue = deque(records.split(state["queue"]))
        self._queue_on_device = None
        self.rng.bit_generator.state = state["rng"]
        self._part_sizes = dict.fromkeys(parts, 0)
        for place, ring in enumerate(self.rings):
            held: dict[int, bytes] = {}
            for number, part in parts.items():
                saved = part["rings"][place]
                packed = records.split(saved["records"])
                slots = saved.get("slots", range(len(packed)))
                held |= zip(slots, packed, strict=True)
                ring.saved_in |= dict.fromkeys(slots, number)
                ring.uses[saved["used"].numpy() if "used" in saved else slice(None)] = saved["uses"].numpy()
                self._part_sizes[number] += len(packed)
            ring.records, ring.newest = [held[slot] for slot in range(len(held))], saved["newest"]
            ring.saved_uses = ring.uses.copy()

    @property
    def is_empty(self) -> bool:
        return self._codec is None

    def holds(self, key: str) -> bool:
        """Whether stored trajectories have this key."""
        return self._codec is not None and any(path == (key,) for path, _, _ in self._codec.layout)

    def _draw(self, ring: _Ring, features: Features) -> np.ndarray:
        slots, held = np.asarray(ring.rule.choose(self._view(ring, features), ring.count)), len(ring.records)
        if slots.shape != (ring.count,) or slots.dtype.kind not in "iu" or not ((slots >= 0) & (slots < held)).all():
            wanted = f"{ring.count} slots from 0 to {held - 1}"
            raise UsageError(f"{type(ring.rule).__name__}.choose must return {wanted}, not {slots.tolist()}.")
        np.add.at(ring.uses, slots, 1)
        return slots

    def _view(self, ring: _Ring, features: Features) -> Stored:
        def read(slots: Sequence[int] | np.ndarray) -> TensorDict:
            return self._unpack([ring.records[slot] for slot in slots])

        return Stored(ring.uses[: len(ring.records)], ring.newest, self.rng, self.clock.progress, read, features)

    def _unpack(self, packed: Sequence[bytes]) -> TensorDict:
        assert self._codec is not None
        return self._codec.unpack(packed)

    def _refuse_unless_it_fits(self, record_bytes: int) -> None:
        held = min(sum(len(ring.uses) for ring in self.rings), self.clock.budget // self.steps)
        if (needed := 2 * held * record_bytes) > (free := machine.free_memory()):  # saving makes a copy
            raise UsageError(
                f"Replay and its checkpoint need about {text.size(needed)} of memory, where {text.size(free)} is free. "
                f"Lower buffer_size{'' if self.compress else ', or set compress=True'}."
            )
