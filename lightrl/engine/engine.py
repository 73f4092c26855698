"""The Engine: run settings, and `fit` and `evaluate` for any algorithm."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import lightning
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightrl import checks, devices, plain, storage
from lightrl.algorithms.base import Algorithm
from lightrl.clock import Clock
from lightrl.collect.source import Setup
from lightrl.engine import folder
from lightrl.engine.console import make_console
from lightrl.engine.evaluators import Evaluators
from lightrl.engine.loop import Intervals, Loop
from lightrl.engine.process import StopSignals, quiet_lightning, torch_threads
from lightrl.engine.run import Run
from lightrl.envs.factory import Env, EnvSource
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.hooks import Hooks
from lightrl.randomness import borrowed_globals, derive_seed, seed_globals
from lightrl.settings import Configurable

Interval = int | Literal["auto"] | None


class Engine(Configurable, Hooks):
    """Drives a `lightning.Trainer` over a stream of batches. Constructing one has no side effect.

    Args:
        frames: the budget, in environment steps. A run ends with the batch that reaches it. None takes the
            algorithm's default, as it does for `workers` and `num_envs`.
        seed: of everything random.
        out: the run folder, which must be new or empty. None makes one under `runs/`.
        workers: processes that collect; 0 collects in this one.
        num_envs: environments in all, shared among the workers.
        asynchronous: workers collect while the learner learns, so batches come from slightly older weights.
        publish_every: updates between the weights that asynchronous workers get. Each takes them between rollouts.
        accelerator: the learner's device: "cpu", "gpu", "cuda:1", "mps", or "auto" for a GPU if there is one.
        worker_devices: where policies act, one for each worker or fewer to be used in turn. By default workers use
            the CPU, and collection in this process uses the learner's device.
        threads: torch's threads in this process. Small networks are fastest on one, which each worker has.
        eval_every: frames between evaluations; "auto" is a tenth of the budget, and None turns them off.
        eval_episodes: episodes in each, played greedily.
        eval_max_steps: where an evaluation episode is cut if it has not ended.
        evaluators: processes that evaluate while training goes on; with 0 it waits for each evaluation.
        evaluator_devices: theirs, used in turn. The default is the CPU.
        checkpoint_every: frames between numbered checkpoints, likewise. The last and the best are always saved.
        log_every: frames between rows of metrics.csv; "auto" is a two-hundredth of the budget.
        callbacks: `lightrl.Callback`s and Lightning's own.
        loggers: Lightning loggers, which get each row of metrics with frames as its step.
        console: whether to print anything.
    """

    def __init__(
        self,
        *,
        frames: int | None = None,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        num_envs: int | None = None,
        asynchronous: bool = False,
        publish_every: int = 1,
        accelerator: str = "cpu",
        worker_devices: Sequence[str] = (),
        threads: int = 1,
        eval_every: Interval = "auto",
        eval_episodes: int = 20,
        eval_max_steps: int = 30_000,
        evaluators: int = 0,
        evaluator_devices: Sequence[str] = (),
        checkpoint_every: Interval = "auto",
        log_every: int | Literal["auto"] = "auto",
        callbacks: Sequence[lightning.Callback] = (),
        loggers: Sequence[Logger] = (),
        console: bool = True,
    ) -> None:
        self.frames = None if frames is None else checks.whole("frames", frames)
        self.seed = checks.whole("seed", seed, 0)
        self.out = None if out is None else Path(str(out)).expanduser()
        self.workers = None if workers is None else checks.whole("workers", workers, 0)
        self.num_envs = None if num_envs is None else checks.whole("num_envs", num_envs)
        self.asynchronous = checks.flag("asynchronous", asynchronous)
        self.publish_every = checks.whole("publish_every", publish_every)
        self.accelerator = devices.check_name("accelerator", accelerator)
        self.worker_devices = devices.check_names("worker_devices", worker_devices)
        self.threads = checks.whole("threads", threads)
        self.eval_every = _check_interval("eval_every", eval_every)
        self.eval_episodes = checks.whole("eval_episodes", eval_episodes)
        self.eval_max_steps = checks.whole("eval_max_steps", eval_max_steps)
        self.evaluators = checks.whole("evaluators", evaluators, 0)
        self.evaluator_devices = devices.check_names("evaluator_devices", evaluator_devices)
        self.checkpoint_every = _check_interval("checkpoint_every", checkpoint_every)
        self.log_every = log_every if log_every == "auto" else checks.whole("log_every", log_every)
        self.callbacks = _check_instances("callbacks", callbacks, lightning.Callback)
        self.loggers = _check_instances("loggers", loggers, Logger)
        self.console = checks.flag("console", console)

    def fit(
        self, algorithm: Algorithm, env: EnvSource, *, resume: str | os.PathLike[str] | None = None
    ) -> dict[str, Any]:
        """Trains, and returns what summary.json holds. An algorithm that already has weights starts from them.

        SIGINT and SIGTERM stop at the end of a batch and save; then they raise KeyboardInterrupt and SystemExit.

        Args:
            algorithm: an instance, such as `PPO()`.
            env: an id, "module:Class", "file.py:Class", a callable that makes an environment, or a `lightrl.Env`.
            resume: a run folder, continued in place. With another `out`, it or any checkpoint is continued there.
        """
        return self._fit(algorithm, Env.of(env), resume, folder.Origin())

    def evaluate(
        self,
        algorithm: Algorithm,
        env: EnvSource,
        *,
        episodes: int | None = None,
        seed: int | None = None,
        greedy: bool = True,
    ) -> dict[str, Any]:
        """Plays fresh episodes with frozen weights and normalisers.

        Returns:
            `episodes`, `return_mean`, `return_std`, `length_mean`, and the mean of each of the task's own metrics.
        """
        _check_algorithm(algorithm)
        env = Env.of(env)
        episodes = self.eval_episodes if episodes is None else checks.whole("episodes", episodes)
        seed = derive_seed(self.seed if seed is None else checks.whole("seed", seed, 0), "evaluate")
        if algorithm.spaces is None:  # an untrained baseline, with the weights that `fit` would start from
            with borrowed_globals(derive_seed(self.seed, "weights")):
                algorithm.ensure_built(_survey(env)[0])
        with torch_threads(self.threads):
            return algorithm.evaluate(env, episodes, seed, greedy=greedy, max_steps=self.eval_max_steps)

    def _fit(self, algorithm: Algorithm, env: Env, resume: Any, origin: folder.Origin) -> dict[str, Any]:
        _check_algorithm(algorithm)
        resume = None if resume is None else storage.find_checkpoint(resume)
        path = folder.choose(self.out, resume, origin.name or f"{type(algorithm).__name__}-{env}")
        checkpoint = None if resume is None else storage.read_checkpoint(resume)
        with torch_threads(self.threads), quiet_lightning():
            learner, setup, notices = self._prepare(algorithm, env, checkpoint)
            console = make_console(self.console)
            run = Run(algorithm, path, console, [algorithm, self, *self.callbacks])
            setup = replace(setup, rollouts_wanted=run._is_heard("on_rollout"))
            evaluators = self._make_evaluators(algorithm, env)
            loop = Loop(run, self, setup, self._intervals(setup.clock.budget), console, StopSignals(), evaluators)
            if resume is not None and checkpoint is not None:
                notices += loop.restore(checkpoint, resume)
                if setup.clock.spent:
                    return loop.report_already_finished()
            resolved = {"frames": setup.clock.budget, "workers": setup.workers, "num_envs": setup.num_envs}
            path = run.folder = folder.create(path, fresh_name=self.out is None and resume is None, resume=resume)
            folder.write_config(path, algorithm, env, self, resolved | {"out": path}, origin)
            source = algorithm.make_source(setup)
            trainer = self._make_trainer(learner, loop, path)
            console.begin(algorithm, setup, source.description, learner, path, notices)
            try:
                with loop.signals, closing(console), closing(source), closing(evaluators):
                    trainer.fit(algorithm, loop.batches_from(source), ckpt_path=resume, weights_only=True)
            finally:
                algorithm.trainer = None
            summary = loop.conclude()
        loop.signals.pass_on()
        return summary

    def _prepare(self, algorithm: Algorithm, env: Env, checkpoint: Any) -> tuple[torch.device, Setup, list[str]]:
        """Everything that can refuse the run, done before anything is written."""
        workers = algorithm.default_workers if self.workers is None else self.workers
        if self.asynchronous and not workers:
            raise UsageError("asynchronous collection needs worker processes. Set workers to 1 or more.")
        if self.publish_every > 1 and not self.asynchronous:
            raise UsageError("publish_every needs asynchronous=True. Synchronous workers get the newest weights.")
        if self.num_envs is not None and self.num_envs < workers:
            raise UsageError(
                f"{workers} workers need at least {workers} environments. Raise num_envs from {self.num_envs}."
            )
        learner, acting = devices.place(self.accelerator, self.worker_devices, workers, algorithm.why_cpu_only(workers))
        num_envs = self.num_envs or max(algorithm.default_num_envs, workers)
        spaces, fixed_size = _survey(env)
        if fixed_size is not None:
            num_envs = fixed_size * max(workers, 1)
            if self.num_envs not in (None, num_envs):
                raise UsageError(
                    f"{env} always makes {fixed_size} environments, {num_envs} in all, not {self.num_envs}. "
                    "Leave num_envs out, or give the function a num_envs parameter."
                )
        seed_globals(derive_seed(self.seed, "weights"))
        algorithm.ensure_built(spaces)
        algorithm.train()
        algorithm.take_records()
        algorithm.clock = Clock()
        notices = []
        if checkpoint is not None:
            _refuse_changes_without_effect(algorithm, self.seed, checkpoint[storage.KEY])
            algorithm.restore(checkpoint)
        budget = self.frames or (algorithm.default_frames if checkpoint is None else algorithm.clock.budget)
        if checkpoint is not None and budget != algorithm.clock.budget and algorithm.clock.frames < budget:
            notices.append(_budget_notice(algorithm, budget))
        algorithm.clock.budget = budget
        report_frames = self._intervals(budget).log
        setup = Setup(env, num_envs, workers, self.asynchronous, acting, self.seed, algorithm.clock, report_frames)
        setup = replace(setup, publish_every=self.publish_every)
        return learner, setup, notices + algorithm.begin_run(setup)

    def _make_evaluators(self, algorithm: Algorithm, env: Env) -> Evaluators:
        if self.evaluator_devices and not self.evaluators:
            raise UsageError("evaluator_devices needs evaluator processes. Set evaluators to 1 or more.")
        found = [devices.find(name) for name in self.evaluator_devices or ("cpu",)]
        count = 0 if self.eval_every is None else self.evaluators
        placed = [found[index % len(found)] for index in range(count)]
        return Evaluators(algorithm, env, placed, self.eval_episodes, self.eval_max_steps)

    def _intervals(self, budget: int) -> Intervals:
        def resolve(interval: Any, parts: int) -> Any:
            return -(-budget // parts) if interval == "auto" else interval

        return Intervals(resolve(self.eval_every, 10), resolve(self.checkpoint_every, 10), resolve(self.log_every, 200))

    def _make_trainer(self, device: torch.device, loop: Loop, path: Path) -> lightning.Trainer:
        return lightning.Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            plugins=[LightningEnvironment()],  # or Lightning would take a SLURM or MPI job's other tasks for its own
            callbacks=[*self.callbacks, loop],
            logger=list(self.loggers) or False,
            default_root_dir=path,
            max_epochs=-1,
            limit_val_batches=0,
            enable_checkpointing=any(
                isinstance(each, lightning.pytorch.callbacks.Checkpoint) for each in self.callbacks
            ),
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_autolog_hparams=False,
        )


def _survey(env: Env) -> tuple[Spaces, int | None]:
    """The spaces, and the number of environments if the source makes that many whatever it is asked."""
    with borrowed_globals(0), closing(env.make(1)) as envs:
        envs.reset(0)
        return envs.spaces, envs.num_envs if envs.size_is_fixed else None


def _refuse_changes_without_effect(algorithm: Algorithm, seed: int, stored: dict[str, Any]) -> None:
    before = {"seed": stored["run"]["seed"], **algorithm.fixed_at_start(plain.decode(stored["algorithm"]["settings"]))}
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


def _check_algorithm(algorithm: Any) -> None:
    if not isinstance(algorithm, Algorithm):
        raise UsageError(
            f"algorithm must be an instance of one of lightrl.algorithms, such as PPO(), got {algorithm!r}."
        )


def _check_interval(name: str, value: Any) -> Interval:
    return value if value is None or value == "auto" else checks.whole(name, value)


def _check_instances(name: str, values: Any, kind: type) -> tuple[Any, ...]:
    for value in checks.several(values):
        if isinstance(value, plain.Missing):
            value()
        if not isinstance(value, kind):
            raise UsageError(f"{name} must hold instances of Lightning's {kind.__name__}, got {value!r}.")
    return checks.several(values)
