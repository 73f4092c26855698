"""An Engine's settings with their defaults and checks, and how a resumed run fills in those that were not given."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import lightning
from lightning.pytorch.loggers import Logger

from lightrl.aliases import Plain, Settings
from lightrl.config import checks, serialization
from lightrl.engine.lightning_trainer import PRECISIONS
from lightrl.errors import UsageError
from lightrl.storage.experiment import ENGINE_SETTINGS

Interval = int | Literal["auto"] | None
MOST_EPISODES = 10**7  # an evaluation keeps a record of each
_MOST_THREADS = 4096
# The others say where this process runs and how loudly, which is not for an earlier one to decide.
_KEPT = {*ENGINE_SETTINGS, "seed", "threads", "eval_num_envs", "checkpoint_every", "log_every"} - {"frames"}


@dataclass(kw_only=True, eq=False, repr=False)
class EngineArguments:
    """The constructor of `Engine`, which explains them."""

    frames: int | None = None
    seed: int = 0
    out: str | os.PathLike[str] | None = None
    init_from: str | os.PathLike[str] | None = None
    workers: int | None = None
    num_envs: int | None = None
    asynchronous: bool | None = None
    publish_every: int = 1
    backend: str = "local"
    ray_address: str | None = None
    worker_timeout: float = 600.0
    max_restarts: int = 10
    learners: int = 1
    precision: str = "32-true"
    compile: bool | Literal["auto"] = "auto"
    cuda_graphs: bool = False
    fast_paths: bool = True
    accelerator: str = "cpu"
    worker_devices: Sequence[str] = ()
    threads: int | Literal["auto"] = "auto"
    eval_env: object = None
    eval_every: Interval = "auto"
    eval_episodes: int = 20
    eval_max_steps: int = 30_000
    eval_epsilon: float | None = None
    eval_num_envs: int | None = None
    evaluators: int = 0
    evaluator_devices: Sequence[str] = ()
    checkpoint_every: Interval = "auto"
    log_every: int | Literal["auto"] = "auto"
    callbacks: Sequence[lightning.Callback] = ()
    loggers: Sequence[Logger] = ()
    tensorboard: bool = False
    wandb: bool | str = False
    console: bool = True

    def __post_init__(self) -> None:
        self.frames = None if self.frames is None else checks.whole("frames", self.frames)
        self.seed = checks.whole("seed", self.seed, 0)
        self.out = None if self.out is None else Path(str(self.out)).expanduser()
        self.init_from = None if self.init_from is None else Path(str(self.init_from)).expanduser()
        self.workers = None if self.workers is None else checks.whole("workers", self.workers, 0)
        self.num_envs = None if self.num_envs is None else checks.whole("num_envs", self.num_envs)
        self.asynchronous = None if self.asynchronous is None else checks.flag("asynchronous", self.asynchronous)
        self.publish_every = checks.whole("publish_every", self.publish_every)
        self.backend = checks.one_of("backend", self.backend, ("local", "ray"))
        self.ray_address = None if self.ray_address is None else str(self.ray_address)
        self.worker_timeout = checks.positive("worker_timeout", self.worker_timeout)
        self.max_restarts = checks.whole("max_restarts", self.max_restarts, 0)
        self.learners = checks.whole("learners", self.learners)
        self.precision = checks.one_of("precision", self.precision, PRECISIONS)
        self.cuda_graphs = checks.flag("cuda_graphs", self.cuda_graphs)
        if self.cuda_graphs:
            self.compile = True
        elif self.compile != "auto":
            self.compile = checks.flag("compile", self.compile)
        self.fast_paths = checks.flag("fast_paths", self.fast_paths)
        self.accelerator = checks.device("accelerator", self.accelerator)
        self.worker_devices = checks.devices("worker_devices", self.worker_devices)
        if self.threads != "auto":
            self.threads = checks.whole("threads", self.threads, high=_MOST_THREADS)
        self.eval_every = _check_interval("eval_every", self.eval_every)
        self.eval_episodes = checks.whole("eval_episodes", self.eval_episodes, high=MOST_EPISODES)
        self.eval_max_steps = checks.whole("eval_max_steps", self.eval_max_steps)
        self.eval_epsilon = None if self.eval_epsilon is None else checks.fraction("eval_epsilon", self.eval_epsilon)
        self.eval_num_envs = None if self.eval_num_envs is None else checks.whole("eval_num_envs", self.eval_num_envs)
        self.evaluators = checks.whole("evaluators", self.evaluators, 0)
        self.evaluator_devices = checks.devices("evaluator_devices", self.evaluator_devices)
        self.checkpoint_every = _check_interval("checkpoint_every", self.checkpoint_every)
        self.log_every = self.log_every if self.log_every == "auto" else checks.whole("log_every", self.log_every)
        self.callbacks = _check_instances("callbacks", self.callbacks, lightning.Callback)
        self.loggers = _check_instances("loggers", self.loggers, Logger)
        self.tensorboard = checks.flag("tensorboard", self.tensorboard)
        self.wandb = self.wandb if isinstance(self.wandb, str) else checks.flag("wandb", self.wandb)
        self.console = checks.flag("console", self.console)


@dataclass(kw_only=True)
class EngineSettings(EngineArguments):
    """A run's copy of them, which other processes can be sent. `given` names those that were passed to the Engine."""

    out: Path | None
    init_from: Path | None
    given: frozenset[str]

    @property
    def cluster(self) -> str | None:
        """The address of the Ray to join."""
        return self.ray_address or (os.environ.get("RAY_ADDRESS") if self.backend == "ray" else None) or None

    def to_keep(self, stored: Plain) -> Settings:
        """The stored settings that were not given now, but for any that those which were would contradict."""
        kept = {name: value for name, value in stored.items() if name in _KEPT - self.given}
        now = replace(self, **kept)
        if now.num_envs is not None and now.num_envs < (now.workers or 0):
            kept.pop("num_envs" if "num_envs" in kept else "workers", None)
        if now.asynchronous and now.workers == 0:
            kept.pop("asynchronous" if "asynchronous" in kept else "workers", None)
        if now.workers == 0 or self.asynchronous is False:
            kept.pop("publish_every", None)
        if self.evaluators:
            kept.pop("learners", None)
        return {name: getattr(now, name) for name in kept if getattr(now, name) != getattr(self, name)}


def _check_interval(name: str, value: Any) -> Interval:
    return value if value is None or value == "auto" else checks.whole(name, value)


def _check_instances(name: str, values: object, kind: type) -> tuple[Any, ...]:
    for value in checks.several(values):
        if isinstance(value, serialization.Missing):
            value()
        if not isinstance(value, kind):
            raise UsageError(f"{name} must hold instances of Lightning's {kind.__name__}, got {value!r}.")
    return checks.several(values)
