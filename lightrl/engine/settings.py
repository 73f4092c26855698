"""An Engine's settings as one frozen value, and how a resumed run fills in those that were not given."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import lightning
from lightning.pytorch.loggers import Logger

from lightrl.aliases import Plain, Settings

Interval = int | Literal["auto"] | None
# The others say where this process runs and how loudly, which is not for an earlier one to decide.
_KEPT = (
    *("seed", "workers", "num_envs", "asynchronous", "publish_every", "learners", "precision", "threads"),
    *(
        "init_from",
        "eval_env",
        "eval_every",
        "eval_episodes",
        "eval_max_steps",
        "eval_epsilon",
        "eval_num_envs",
        "checkpoint_every",
        "log_every",
    ),
)


@dataclass(frozen=True)
class EngineSettings:
    """`Engine` explains them. `given` names those that were passed to it."""

    frames: int | None
    seed: int
    out: Path | None
    init_from: Path | None
    workers: int | None
    num_envs: int | None
    asynchronous: bool | None
    publish_every: int
    backend: str
    ray_address: str | None
    worker_timeout: float
    max_restarts: int
    learners: int
    precision: str
    compile: bool | Literal["auto"]
    cuda_graphs: bool
    fast_paths: bool
    accelerator: str
    worker_devices: tuple[str, ...]
    threads: int | Literal["auto"]
    eval_env: object
    eval_every: Interval
    eval_episodes: int
    eval_max_steps: int
    eval_epsilon: float | None
    eval_num_envs: int | None
    evaluators: int
    evaluator_devices: tuple[str, ...]
    checkpoint_every: Interval
    log_every: int | Literal["auto"]
    callbacks: tuple[lightning.Callback, ...]
    loggers: tuple[Logger, ...]
    tensorboard: bool
    wandb: bool | str
    console: bool
    given: frozenset[str]

    @property
    def cluster(self) -> str | None:
        """The address of the Ray to join."""
        return self.ray_address or (os.environ.get("RAY_ADDRESS") if self.backend == "ray" else None) or None

    def to_keep(self, stored: Plain) -> Settings:
        """The stored settings that were not given now, but for any that those which were would contradict."""
        kept: Settings = {
            name: int(value) if isinstance(value, float) and name != "eval_epsilon" else value  # 1e4 is a whole number
            for name, value in stored.items()
            if name in _KEPT and name not in self.given
        }
        now = replace(self, **kept)
        if now.num_envs is not None and now.num_envs < (now.workers or 0):
            kept.pop("num_envs" if "num_envs" in kept else "workers", None)
        if now.asynchronous and now.workers == 0:
            kept.pop("asynchronous" if "asynchronous" in kept else "workers", None)
        if now.workers == 0 or self.asynchronous is False:
            kept.pop("publish_every", None)
        if self.evaluators:
            kept.pop("learners", None)
        return {name: value for name, value in kept.items() if value != getattr(self, name)}
