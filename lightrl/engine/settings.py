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
from lightrl.config.fields import check_settings, setting
from lightrl.engine.lightning_trainer import PRECISIONS
from lightrl.errors import UsageError
from lightrl.storage.experiment import ENGINE_SETTINGS

Interval = int | Literal["auto"] | None
MOST_EPISODES = 10**7  # an evaluation keeps a record of each
_MOST_THREADS = 4096
# The others say where this process runs and how loudly, which is not for an earlier one to decide.
_KEPT = {*ENGINE_SETTINGS, "seed", "threads", "eval_num_envs", "checkpoint_every", "log_every"} - {"frames"}


def _check_instances(name: str, values: object, kind: type) -> tuple[Any, ...]:
    for value in checks.several(values):
        if isinstance(value, serialization.Missing):
            value()
        if not isinstance(value, kind):
            raise UsageError(f"{name} must hold instances of Lightning's {kind.__name__}, got {value!r}.")
    return checks.several(values)


@dataclass(kw_only=True, eq=False, repr=False)
class EngineArguments:
    """The constructor of `Engine`, which explains them."""

    frames: int | None = setting(None, checks.whole)
    seed: int = setting(0, checks.whole, 0)
    out: str | os.PathLike[str] | None = setting(None, checks.path)
    init_from: str | os.PathLike[str] | None = setting(None, checks.path)
    workers: int | None = setting(None, checks.whole, 0)
    num_envs: int | None = setting(None, checks.whole)
    asynchronous: bool | None = setting(None, checks.flag)
    publish_every: int = setting(1, checks.whole)
    backend: str = setting("local", checks.one_of, ("local", "ray"))
    ray_address: str | None = setting(None, lambda _, address: str(address))
    worker_timeout: float = setting(600.0, checks.positive)
    max_restarts: int = setting(10, checks.whole, 0)
    learners: int = setting(1, checks.whole)
    precision: str = setting("32-true", checks.one_of, PRECISIONS)
    compile: bool | Literal["auto"] = setting("auto", checks.auto_or, checks.flag)
    cuda_graphs: bool = setting(False, checks.flag)
    fast_paths: bool = setting(True, checks.flag)
    accelerator: str = setting("cpu", checks.device)
    worker_devices: Sequence[str] = setting((), checks.each, checks.device)
    threads: int | Literal["auto"] = setting("auto", checks.auto_or, checks.whole, 1, _MOST_THREADS)
    eval_env: object = None
    eval_every: Interval = setting("auto", checks.auto_or, checks.whole)
    eval_episodes: int = setting(20, checks.whole, 1, MOST_EPISODES)
    eval_max_steps: int = setting(30_000, checks.whole)
    eval_epsilon: float | None = setting(None, checks.fraction)
    eval_num_envs: int | None = setting(None, checks.whole)
    evaluators: int = setting(0, checks.whole, 0)
    evaluator_devices: Sequence[str] = setting((), checks.each, checks.device)
    checkpoint_every: Interval = setting("auto", checks.auto_or, checks.whole)
    log_every: int | Literal["auto"] = setting("auto", checks.auto_or, checks.whole)
    callbacks: Sequence[lightning.Callback] = setting((), _check_instances, lightning.Callback)
    loggers: Sequence[Logger] = setting((), _check_instances, Logger)
    tensorboard: bool = setting(False, checks.flag)
    wandb: bool | str = False
    console: bool = setting(True, checks.flag)

    def __post_init__(self) -> None:
        check_settings(self)
        self.compile = self.cuda_graphs or self.compile
        if not isinstance(self.wandb, str):
            self.wandb = checks.flag("wandb", self.wandb)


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
