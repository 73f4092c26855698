"""From an Engine's settings to the plan of a run. Everything that can refuse a run happens here, before any writing."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.stored_weights import restore
from lightrl.collect.source import Setup
from lightrl.config import checks, serialization
from lightrl.distributed.pool import Supervision
from lightrl.engine import automatic
from lightrl.engine.resuming import refuse_changes_without_effect
from lightrl.engine.settings import EngineSettings
from lightrl.engine.starting import start_from
from lightrl.envs import simulators
from lightrl.envs.factory import Task
from lightrl.errors import UsageError
from lightrl.fast import switch
from lightrl.fast.native import toolchain
from lightrl.networks.modes import leave_eval_mode
from lightrl.runtime import devices, scopes
from lightrl.runtime.clock import Clock
from lightrl.runtime.seeding import derive_seed, seed_everything
from lightrl.storage.checkpoint import Checkpoint

_LEAST_PROCESS_BYTES = 20 * 10**6
_LEAST_STEP_BYTES = 40


@dataclass(frozen=True)
class RunPlan:
    """Attributes:
    setup: what the source of batches needs.
    eval_env: the task of its evaluations.
    eval_every, checkpoint_every, log_every: in frames; None is never.
    learners, evaluators: the device of each.
    rank: which of the learners this process is.
    threads: torch's, in this process.
    notices: what the user is to be told at the start.
    """

    settings: EngineSettings
    setup: Setup
    eval_env: Task
    eval_every: int | None
    checkpoint_every: int | None
    log_every: int
    learners: tuple[torch.device, ...]
    evaluators: tuple[torch.device, ...]
    rank: int
    threads: int
    notices: tuple[str, ...]


def make_plan(
    settings: EngineSettings, algorithm: Algorithm, env: Task, checkpoint: Checkpoint | None, rank: int = 0
) -> RunPlan:
    """Builds the algorithm, restores it if there is a checkpoint, and has it begin the run."""
    torchs_threads = torch.get_num_threads()
    if torch.get_default_dtype() != torch.float32:
        raise UsageError(
            f"lightrl trains in float32, but torch's default dtype is {torch.get_default_dtype()}. Call "
            "torch.set_default_dtype(torch.float32) before training."
        )
    workers = algorithm.default_workers if settings.workers is None else settings.workers
    if settings.backend == "ray":
        workers = max(workers, 1)
    by_default = algorithm.default_asynchronous and workers > 0
    asynchronous = by_default if settings.asynchronous is None else settings.asynchronous
    _refuse_contradictions(settings, workers, asynchronous)
    for tracker in ("tensorboard", "wandb"):
        if getattr(settings, tracker):
            checks.installed(f"Logging to {tracker}", tracker, tracker)
    features = _features(settings, workers, asynchronous)
    if refusal := algorithm.capabilities.why_not_run(type(algorithm).__name__, features):
        raise UsageError(refusal)
    learners, acting = _place(settings, algorithm, features, rank)
    if settings.cuda_graphs and learners[0].type != "cuda":
        raise UsageError("cuda_graphs needs a learner on a CUDA device. Set accelerator='gpu', or use compile=True.")
    if settings.compile is True and learners[0].type == "cpu" and not toolchain.has_compiler():
        raise UsageError(
            f"compile needs a C++ compiler on the CPU. Install {toolchain.COMPILER}, or name another in CXX."
        )
    evaluators = [devices.find(name) for name in settings.evaluator_devices or ("cpu",)] * settings.evaluators

    if checkpoint is not None:  # first, since its spaces say how to read some environments
        refuse_changes_without_effect(algorithm, settings.seed, checkpoint)
        restore(algorithm, checkpoint)
    problem = algorithm.problem
    eval_task = None if settings.eval_env is None else problem.task(settings.eval_env)
    to_make = _simulator_plan(settings, algorithm, workers, acting[0])
    notices: list[str] = []
    listener = notices if hasattr(algorithm, "rollout_plan") else None
    with scopes.variable(simulators.plan, to_make._replace(notices=listener)):
        spaces, fixed_size = problem.infer_spaces(env, eval_task)
    seed_everything(derive_seed(settings.seed, "weights"))
    with devices.torch_threads(1):  # or the first weights would depend on the machine
        algorithm.ensure_built(spaces)
    num_envs = _count_envs(settings, algorithm, env, workers, fixed_size)
    eval_rows = min(settings.eval_num_envs or to_make.num_envs, to_make.num_envs)
    if getattr(spaces, "on_device", False):  # so that evaluation has the rows of training
        settings = replace(settings, eval_num_envs=eval_rows)
    with scopes.variable(simulators.plan, to_make._replace(num_envs=eval_rows)):
        if eval_task is not None and hasattr(algorithm, "policy"):
            algorithm.policy.require_fit(problem.infer_spaces(eval_task)[0], f"eval_env, {eval_task}")
    if settings.learners > 1 and asynchronous and num_envs % workers:
        raise UsageError(f"Several learners need batches of one size. Make num_envs a multiple of {workers} workers.")
    leave_eval_mode(algorithm)
    algorithm.take_records()
    if checkpoint is None:
        algorithm.clock = Clock()
    budget = problem.budget(env, settings.frames, checkpoint)
    if checkpoint is not None and budget != algorithm.clock.budget and algorithm.clock.frames < budget:
        notices.append(_budget_notice(algorithm, budget))
    algorithm.clock.budget, algorithm.starts_trained = budget, settings.init_from is not None
    if settings.init_from is not None and checkpoint is None:
        notices += start_from(settings.init_from, algorithm)

    def resolve(interval: Any, parts: int) -> Any:
        return -(-budget // parts) if interval == "auto" else interval

    eval_every, log_every = resolve(settings.eval_every, 10), resolve(settings.log_every, 200)
    setup = Setup(env, num_envs, workers, asynchronous, acting, settings.seed, algorithm.clock, log_every)
    setup = replace(
        setup,
        eval_env=eval_task,
        publish_every=settings.publish_every,
        backend=settings.backend,
        ray_address=settings.cluster,
        learners=settings.learners,
        precision=settings.precision,
        compiled=settings.compile is True,
        compiled_rollouts=settings.compile is True,
        fast_paths=settings.fast_paths,
        learner_device=learners[rank],
        supervision=Supervision(settings.worker_timeout, settings.max_restarts),
    )
    if rank:
        setup = replace(setup, seed=derive_seed(settings.seed, "learner", rank))
        seed_everything(setup.seed)
    notices += algorithm.begin_run(setup)
    if settings.compile == "auto" and (chosen := automatic.with_compiling(algorithm, setup, features)) != setup:
        if toolchain.has_compiler():
            setup = chosen
        elif chosen.compiled:
            notices.append(f"A run this long would be faster with a C++ compiler. Install {toolchain.COMPILER}.")
    for owner, idle in ((algorithm, algorithm.unused_settings()), (env, env.unused_settings())):
        for name, reason in idle.items():
            if name in owner.settings and not serialization.is_default(owner, name):
                notices.append(f"{name} has no effect {reason}.")
    notices += [f"{name} has no effect {reason}." for name, reason in _unused_settings(settings, workers).items()]
    if settings.fast_paths and (missing := switch.missing_name()):
        notices.append(f"The fast paths are off, since the installed torch has no {missing}.")
    evaluators = evaluators[: 0 if eval_every is None else settings.evaluators]
    threads = settings.threads
    if threads == "auto":
        others = len(evaluators) + (workers if settings.cluster is None else 0)
        threads = automatic.count_threads(algorithm, setup, learners[0], others, torchs_threads)
    checkpoint_every = resolve(settings.checkpoint_every, 10)
    return RunPlan(
        settings,
        setup,
        env if eval_task is None else eval_task,
        eval_every,
        checkpoint_every,
        log_every,
        learners,
        tuple(evaluators),
        rank,
        threads,
        tuple(notices),
    )


def _simulator_plan(
    settings: EngineSettings, algorithm: Algorithm, workers: int, device: torch.device
) -> simulators.Plan:
    """A simulator allocates as it is made, so a rollout that no spaces would let fit is refused first."""
    num_envs = max((settings.num_envs or algorithm.default_num_envs) // max(workers, 1), 1)
    least = num_envs * getattr(algorithm, "rollout_steps", 0) * _LEAST_STEP_BYTES
    checks.fits_in_memory(f"A rollout of {num_envs:,} environments", least, "Lower num_envs or rollout_steps.")
    return simulators.Plan(num_envs, settings.seed, device, bool(algorithm.privileged_keys))


def _unused_settings(settings: EngineSettings, workers: int) -> dict[str, str]:
    idle: dict[str, str] = {}
    if settings.eval_every is None:
        used = {"evaluators": settings.evaluators, "eval_epsilon": settings.eval_epsilon, "eval_env": settings.eval_env}
        idle |= {name: "in training with eval_every=None" for name, value in used.items() if value}
    if len(settings.worker_devices) > max(workers, 1):
        idle["Part of worker_devices"] = "since there are fewer workers than devices"
    return idle


def _refuse_contradictions(settings: EngineSettings, workers: int, asynchronous: bool) -> None:
    if asynchronous and not workers:
        raise UsageError("asynchronous collection needs worker processes. Set workers to 1 or more.")
    if settings.publish_every > 1 and not asynchronous:
        raise UsageError("publish_every needs asynchronous=True. Synchronous workers get the newest weights.")
    if settings.num_envs is not None and settings.num_envs < workers:
        raise UsageError(
            f"{workers} workers need at least {workers} environments. Raise num_envs from {settings.num_envs}."
        )
    if settings.evaluator_devices and not settings.evaluators:
        raise UsageError("evaluator_devices needs evaluator processes. Set evaluators to 1 or more.")
    if settings.learners > 1 and settings.evaluators:
        raise UsageError("Several learners evaluate in step, not in the background. Set evaluators to 0.")
    checks.can_use_backend(settings.backend, settings.ray_address)
    if settings.backend == "local":
        count = settings.learners * (workers + 1) + settings.evaluators
        checks.fits_in_memory(f"{count:,} processes", count * _LEAST_PROCESS_BYTES, "Lower workers, or use Ray.")


def _features(settings: EngineSettings, workers: int, asynchronous: bool) -> set[str]:
    """What the run asks of a method, by the names that `Capabilities` knows."""
    asked = {
        "workers": workers,
        "local workers": workers and settings.backend == "local",
        "num_envs": (settings.num_envs or 1) > 1,
        "asynchronous": asynchronous,
        "publish_every": settings.publish_every > 1,
        "learners": settings.learners > 1,
        "compile": settings.compile is True,
        "precision": settings.precision != "32-true",
        "gpu": {settings.accelerator, *settings.worker_devices} - {"cpu", "auto"},
        "mps": settings.accelerator == "mps",
    }
    return {name for name, is_asked in asked.items() if is_asked}


def _place(
    settings: EngineSettings, algorithm: Algorithm, features: set[str], rank: int
) -> tuple[tuple[torch.device, ...], tuple[torch.device, ...]]:
    """The learners' devices, and those that this learner's collectors take in turn."""
    refusal = partial(algorithm.capabilities.why_not_run, type(algorithm).__name__)
    if refusal(features | {"gpu"}):  # "auto" then means the CPU
        return (devices.CPU,) * settings.learners, (devices.CPU,)
    learners = devices.find_several(settings.accelerator, settings.learners)
    if learners[0].type == "mps" and (reason := refusal(features | {"mps"})):
        if settings.accelerator != "auto":
            raise UsageError(reason)
        learners = (devices.CPU,)
    if settings.cluster is None:
        acting = tuple(devices.find_near(name, learners[rank]) for name in settings.worker_devices)
    else:  # the cluster's GPUs, which this machine cannot see
        acting = tuple(map(devices.elsewhere, settings.worker_devices))
    return learners, acting or (devices.CPU if "workers" in features else learners[rank],)


def _count_envs(settings: EngineSettings, algorithm: Algorithm, env: Task, workers: int, fixed_size: int | None) -> int:
    if fixed_size is None:
        return settings.num_envs or max(algorithm.default_num_envs, workers)
    num_envs = fixed_size * max(workers, 1)
    if settings.num_envs not in (None, num_envs) and "num_envs" in settings.given:
        raise UsageError(
            f"{env} always makes {fixed_size} environments, {num_envs} in all, not {settings.num_envs}. "
            "Leave num_envs out, or give the function a num_envs parameter."
        )
    return num_envs


def _budget_notice(algorithm: Algorithm, budget: int) -> str:
    clock = algorithm.clock
    before, after = clock.progress, clock.frames / budget
    moves = [f"{name} {rate(before):.3g} to {rate(after):.3g}" for name, rate in algorithm.schedules().items()]
    notice = f"The budget goes from {clock.budget:,} to {budget:,} frames, so the run is {after:.0%} done."
    return f"{notice} Its schedules move with that: {', '.join(moves)}." if moves else notice
