"""What the Engine asks of any source of batches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict

from lightrl.aliases import StateDict
from lightrl.collect.episodes import Episode
from lightrl.distributed.pool import Supervision
from lightrl.envs.access import EnvRequest
from lightrl.envs.batched import BatchedEnv
from lightrl.envs.factory import Env
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.runtime.clock import Clock
from lightrl.runtime.devices import CPU
from lightrl.runtime.seeding import derive_seed

Totals: TypeAlias = dict[str, tuple[float, int]]  # a sum and a count for each name


def add_totals(totals: Totals, more: Mapping[str, tuple[float, int]]) -> None:
    for name, (total, count) in more.items():
        before = totals.get(name, (0.0, 0))
        totals[name] = before[0] + total, before[1] + count


@dataclass(frozen=True)
class WorkerSpec:
    """One collector's share of the environments."""

    env: Env
    first_env: int
    num_envs: int
    env_seed: int
    seed: int  # for the global generators of a worker process
    device: torch.device
    all_envs: int | None = None  # in the whole run, if there are others
    fast_paths: bool = True
    is_shown: bool = False  # whether hooks see its rollouts, and so may keep them
    compiled: bool = False  # whether a FunctionalEnv's rollouts are
    compiled_from: int | None = None  # the step from which those of other environments are too
    changes: tuple[EnvRequest, ...] = ()  # that the run has made to its environments

    def make(self, like: Spaces | None = None) -> BatchedEnv:
        return self.env.make(self.num_envs, self.env_seed, like=like, device=self.device)


@dataclass(frozen=True)
class Setup:
    """The Engine's settings that a source needs."""

    env: Any  # what the algorithm's `task` returned
    num_envs: int
    workers: int
    asynchronous: bool
    devices: tuple[torch.device, ...]
    seed: int
    clock: Clock
    report_frames: int  # a source that reports in lumps should keep them below this
    eval_env: object = None  # the task of evaluations, if it is another
    rollouts_wanted: bool = False  # whether any hook looks at rollouts
    publish_every: int = 1  # updates between the weights that asynchronous workers get
    backend: str = "local"
    ray_address: str | None = None
    learners: int = 1
    precision: str = "32-true"
    compiled: bool = False  # whether updates are
    compiled_from: int = 0  # the frame until which they are eager, while their graphs are built
    compiled_rollouts: bool = False
    learner_device: torch.device = CPU
    fast_paths: bool = True
    supervision: Supervision = field(default_factory=Supervision)
    env_changes: list[EnvRequest] = field(default_factory=list)  # which new environments are given

    def describe_workers(self, kind: str = "") -> str:
        noun = "Ray actor" if self.backend == "ray" else "worker"
        return " ".join(filter(None, ("in", str(self.workers), kind, f"{noun}s" if self.workers > 1 else noun)))

    def placements(self, attempt: int = 0) -> list[WorkerSpec]:
        """One for each worker, or one for this process. Seeds move on with the clock, so a restart repeats nothing."""
        count = max(self.workers, 1)
        when = (self.clock.frames, attempt) if attempt else (self.clock.frames,)
        edges = [self.num_envs * index // count for index in range(count + 1)]
        return [
            WorkerSpec(
                self.env,
                first_env=edges[index],
                num_envs=edges[index + 1] - edges[index],
                env_seed=derive_seed(self.seed, "envs", *when) + edges[index],
                seed=derive_seed(self.seed, "worker", index, *when),
                device=self.devices[index % len(self.devices)],
                all_envs=self.num_envs,
                fast_paths=self.fast_paths,
                is_shown=self.rollouts_wanted,
                compiled=self.compiled_rollouts,
                compiled_from=self.compiled_from // self.num_envs if self.compiled else None,
                changes=tuple(self.env_changes),
            )
            for index in range(count)
        ]


@dataclass
class CollectedBatch:
    """A batch, and what happened while it was made."""

    batch: TensorDict = field(default_factory=TensorDict)
    frames: int = 0
    episodes: list[Episode] = field(default_factory=list)
    rollouts: list[TensorDict] = field(default_factory=list)
    updates: int = 0  # taken by the workers themselves
    metrics: Totals = field(default_factory=dict)


class Source:
    """Nothing runs until `start`. `close` is safe at any time."""

    description: str

    def describe(self, setup: Setup) -> tuple[str, str]:
        """A label and a line, for the console."""
        envs = f"{setup.num_envs} environments" if setup.num_envs > 1 else "1 environment"
        acting = ", ".join(dict.fromkeys(map(str, setup.devices)))
        each = ", for each learner" if setup.learners > 1 else ""
        return "collection", f"{envs} {self.description}, on {acting}{each}"

    def start(self, state: StateDict | None = None) -> str | None:
        """Begins, from a `state_dict` if given. Returns what of that could not be restored, as a sentence."""
        return None

    def fetch(self) -> CollectedBatch:
        """The next batch, made with the newest weights that the mode allows."""
        raise NotImplementedError

    def is_ready(self) -> bool:
        """False while `fetch` would only wait for work that is going on elsewhere."""
        return True

    def pause(self) -> list[CollectedBatch]:
        """Leaves the weights alone until the next `fetch`. Returns any work that was done but not yet delivered."""
        return []

    def ask_envs(self, request: EnvRequest) -> list[object]:
        """What its environments answer, in their order."""
        raise UsageError("This run has no environments.")

    def state_dict(self) -> StateDict | None:
        """Tensors and plain values."""
        return None

    def close(self) -> None:
        pass
