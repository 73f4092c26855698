"""From an Engine's settings to a run's `Setup`. Everything that can refuse a run happens here, before any writing."""

import os
import shutil
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from lightrl import storage
from lightrl.algorithms.base import Algorithm
from lightrl.collect.source import Setup, Supervision
from lightrl.config import checks, serialization
from lightrl.engine import trackers
from lightrl.envs.factory import Task
from lightrl.errors import UsageError
from lightrl.runtime import devices
from lightrl.runtime.clock import Clock
from lightrl.runtime.seeding import derive_seed, seed_everything

if TYPE_CHECKING:
    from lightrl.engine.engine import Engine

_LEAST_PROCESS_BYTES = 20 * 10**6
_COMPILER = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")


@dataclass(frozen=True)
class Intervals:
    """In frames; None is never."""

    evaluation: int | None
    checkpoint: int | None
    log: int


@dataclass(frozen=True)
class Prepared:
    setup: Setup
    intervals: Intervals
    learners: tuple[torch.device, ...]
    evaluators: tuple[torch.device, ...]
    notices: list[str]


def prepare(engine: "Engine", algorithm: Algorithm, env: Task, checkpoint: Any, rank: int = 0) -> Prepared:
    """Builds the algorithm, restores it if there is a checkpoint, and has it begin the run."""
    workers = algorithm.default_workers if engine.workers is None else engine.workers
    workers = max(workers, engine.backend == "ray")
    by_default = algorithm.default_asynchronous and workers > 0
    asynchronous = by_default if engine.asynchronous is None else engine.asynchronous
    _refuse_contradictions(engine, workers, asynchronous)
    trackers.require(tensorboard=engine.tensorboard, wandb=engine.wandb)
    learners, acting = _place(engine, algorithm, workers, rank)
    if engine.cuda_graphs and learners[0].type != "cuda":
        raise UsageError("cuda_graphs needs a learner on a CUDA device. Set accelerator='gpu', or use compile=True.")
    if engine.compile and learners[0].type == "cpu" and not shutil.which(os.environ.get("CXX", _COMPILER)):
        raise UsageError(f"compile needs a C++ compiler on the CPU. Install {_COMPILER}, or name another in CXX.")
    evaluators = [devices.find(name) for name in engine.evaluator_devices or ("cpu",)] * engine.evaluators

    spaces, fixed_size = algorithm.infer_spaces(env)
    seed_everything(derive_seed(engine.seed, "weights"))
    algorithm.ensure_built(spaces)
    num_envs = _count_envs(engine, algorithm, env, workers, fixed_size)
    if engine.learners > 1 and asynchronous and num_envs % workers:
        raise UsageError(f"Several learners need batches of one size. Make num_envs a multiple of {workers} workers.")
    algorithm.train()
    algorithm.take_records()
    algorithm.clock = Clock()
    if checkpoint is not None:
        _refuse_changes_without_effect(algorithm, engine.seed, checkpoint[storage.KEY])
        algorithm.restore(checkpoint)
    budget, notices = algorithm.choose_budget(engine.frames, resuming=checkpoint is not None), []
    if checkpoint is not None and budget != algorithm.clock.budget and algorithm.clock.frames < budget:
        notices.append(_budget_notice(algorithm, budget))
    algorithm.clock.budget = budget

    def resolve(interval: Any, parts: int) -> Any:
        return -(-budget // parts) if interval == "auto" else interval

    every = Intervals(
        resolve(engine.eval_every, 10), resolve(engine.checkpoint_every, 10), resolve(engine.log_every, 200)
    )
    setup = Setup(env, num_envs, workers, asynchronous, acting, engine.seed, algorithm.clock, every.log)
    setup = replace(
        setup,
        publish_every=engine.publish_every,
        backend=engine.backend,
        ray_address=engine.ray_address,
        learners=engine.learners,
        precision=engine.precision,
        compiled=engine.compile,
        supervision=Supervision(engine.worker_timeout, engine.max_restarts),
    )
    if rank:
        setup = replace(setup, seed=derive_seed(engine.seed, "learner", rank))
        seed_everything(setup.seed)
    evaluating = 0 if every.evaluation is None else engine.evaluators
    return Prepared(setup, every, learners, tuple(evaluators[:evaluating]), notices + algorithm.begin_run(setup))


def _refuse_contradictions(engine: "Engine", workers: int, asynchronous: bool) -> None:
    if asynchronous and not workers:
        raise UsageError("asynchronous collection needs worker processes. Set workers to 1 or more.")
    if engine.publish_every > 1 and not asynchronous:
        raise UsageError("publish_every needs asynchronous=True. Synchronous workers get the newest weights.")
    if engine.num_envs is not None and engine.num_envs < workers:
        raise UsageError(
            f"{workers} workers need at least {workers} environments. Raise num_envs from {engine.num_envs}."
        )
    if engine.evaluator_devices and not engine.evaluators:
        raise UsageError("evaluator_devices needs evaluator processes. Set evaluators to 1 or more.")
    if engine.learners > 1 and engine.evaluators:
        raise UsageError("Several learners evaluate in step, not in the background. Set evaluators to 0.")
    checks.can_use_backend(engine.backend, engine.ray_address)
    if engine.backend == "local":
        count = engine.learners * (workers + 1) + engine.evaluators
        checks.fits_in_memory(f"{count:,} processes", count * _LEAST_PROCESS_BYTES, "Lower workers, or use Ray.")


def _place(
    engine: "Engine", algorithm: Algorithm, workers: int, rank: int
) -> tuple[tuple[torch.device, ...], tuple[torch.device, ...]]:
    """The learners' devices, and those that this learner's collectors take in turn."""
    if why := algorithm.why_cpu_only(workers if engine.backend == "local" else 0):
        if {engine.accelerator, *engine.worker_devices} - {"cpu", "auto"}:
            raise UsageError(why)
        return (devices.CPU,) * engine.learners, (devices.CPU,)
    learners = devices.find_several(engine.accelerator, engine.learners)
    if engine.ray_address is None:
        acting = tuple(map(devices.find, engine.worker_devices))
    else:  # the cluster's GPUs, which this machine cannot see
        acting = tuple(map(devices.elsewhere, engine.worker_devices))
    return learners, acting or (devices.CPU if workers else learners[rank],)


def _count_envs(engine: "Engine", algorithm: Algorithm, env: Task, workers: int, fixed_size: int | None) -> int:
    if fixed_size is None:
        return engine.num_envs or max(algorithm.default_num_envs, workers)
    num_envs = fixed_size * max(workers, 1)
    if engine.num_envs not in (None, num_envs):
        raise UsageError(
            f"{env} always makes {fixed_size} environments, {num_envs} in all, not {engine.num_envs}. "
            "Leave num_envs out, or give the function a num_envs parameter."
        )
    return num_envs


def _refuse_changes_without_effect(algorithm: Algorithm, seed: int, stored: dict[str, Any]) -> None:
    before = {
        "seed": stored["run"]["seed"],
        **algorithm.fixed_at_start(serialization.decode(stored["algorithm"]["settings"])),
    }
    for name, value in {"seed": seed, **algorithm.fixed_at_start(algorithm.settings)}.items():
        if value != before[name]:
            raise UsageError(
                f"{name} cannot change on resuming: the run's is {before[name]!r}. Start a new run for that."
            )


def _budget_notice(algorithm: Algorithm, budget: int) -> str:
    clock = algorithm.clock
    before, after = clock.progress, clock.frames / budget
    moves = [f"{name} {rate(before):.3g} to {rate(after):.3g}" for name, rate in algorithm.schedules().items()]
    effect = f"Any schedule moves from {before:.0%} to {after:.0%} of its course"
    return (
        f"The budget goes from {clock.budget:,} to {budget:,} frames. {effect}{': ' * bool(moves)}{', '.join(moves)}."
    )
