"""One call of `Engine.fit`: find the folder and the checkpoint, prepare, train, and conclude."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightrl import storage
from lightrl.algorithms.base import Algorithm
from lightrl.console.plain import make_console
from lightrl.distributed import processes
from lightrl.engine import trackers
from lightrl.engine.compiling import compiled_networks
from lightrl.engine.evaluators import Evaluators
from lightrl.engine.learners import other_learners
from lightrl.engine.lightning_trainer import full_precision_outputs, make_trainer, must_see_steps
from lightrl.engine.loop import Loop
from lightrl.engine.preparation import prepare
from lightrl.engine.run import Run
from lightrl.engine.signals import quiet_lightning, torch_threads
from lightrl.envs.factory import Task
from lightrl.runtime import devices
from lightrl.storage import folder

if TYPE_CHECKING:
    from lightrl.engine.engine import Engine


def fit(engine: "Engine", algorithm: Algorithm, env: Task, resume: Any, origin: folder.Origin) -> dict[str, Any]:
    name = origin.name or f"{type(algorithm).__name__}-{env}"
    with ExitStack() as stack:
        if automatic := resume == "auto":
            path = engine.out or folder.name_by_settings(name, algorithm, env, engine.seed)
        else:
            resume = None if resume is None else storage.find_checkpoint(resume)
            path = folder.choose(engine.out, resume, name)
        if in_place := (automatic or resume is not None) and (path / storage.CONFIG).exists():
            stack.enter_context(folder.locked(path))
        if automatic:
            resume = folder.find_own_run(path, algorithm, env)
        resume, checkpoint, notices = (None, None, []) if resume is None else storage.read_newest_whole(resume)
        devices.keep_freed_memory()
        stack.enter_context(torch_threads(engine.threads))
        stack.enter_context(quiet_lightning())
        others = b"" if engine.learners == 1 else _pack_for_other_learners(engine, algorithm, env, resume)
        learner = _Learner(engine, algorithm, env, path, resume, checkpoint)
        setup, loop = learner.setup, learner.loop
        if setup.clock.spent:
            return loop.report_already_finished()
        if not in_place:
            fresh_name = engine.out is None and resume is None and not automatic
            path = loop.run.folder = folder.create(path, stack, fresh_name=fresh_name)
        resolved = {"frames": setup.clock.budget, "workers": setup.workers, "num_envs": setup.num_envs, "out": path}
        folder.write_config(path, algorithm, env, engine, resolved, origin)
        if resume is not None:
            folder.take_metrics(path, resume)
        with other_learners(others, path, learner.devices):
            learner.train(notices)
        summary = loop.conclude()
    loop.signals.pass_on()
    return summary


class _Learner:
    """The first learner owns the console, the files and the run's hooks. Any others only keep step with it."""

    def __init__(
        self,
        engine: "Engine",
        algorithm: Algorithm,
        env: Task,
        path: Path,
        resume: Path | None,
        checkpoint: Any,
        rank: int = 0,
    ) -> None:
        self.engine, self.algorithm, self.resume = engine, algorithm, resume
        prepared = prepare(engine, algorithm, env, checkpoint, rank)
        self.devices, self.notices = prepared.learners, prepared.notices
        console = make_console(engine.console and not rank)
        run = Run(
            algorithm, path, console, [algorithm] if rank else [algorithm, engine, *engine.callbacks], engine.seed
        )
        self.setup = replace(prepared.setup, rollouts_wanted=run._is_heard("on_rollout"))
        evaluators = Evaluators(algorithm, env, prepared.evaluators, engine.eval_episodes, engine.eval_max_steps)
        self.loop = Loop(run, engine, self.setup, prepared.intervals, console, evaluators, rank)
        if resume is not None:
            self.notices += self.loop.restore(checkpoint, resume)

    def train(self, notices: list[str]) -> None:
        engine, algorithm, loop, path = self.engine, self.algorithm, self.loop, self.loop.run.folder
        source = algorithm.make_source(self.setup)
        loop.console.begin(
            algorithm, self.setup, source.describe(self.setup), self.devices, path, notices + self.notices
        )
        try:
            with ExitStack() as stack:
                stack.enter_context(closing(loop.console))
                loop.run._announce("on_start")
                tracking = trackers.opened(path, loop.clock.frames, tensorboard=engine.tensorboard, wandb=engine.wandb)
                loggers = [*engine.loggers, *stack.enter_context(tracking)]
                trainer = make_trainer(self.devices, engine.precision, [*engine.callbacks, loop], loggers, path)
                algorithm._steps_through_lightning = must_see_steps(trainer, algorithm)
                stack.enter_context(full_precision_outputs(algorithm, engine.precision))
                if engine.compile:
                    stack.enter_context(compiled_networks(algorithm, cuda_graphs=engine.cuda_graphs))
                with loop.signals, closing(source), closing(loop.evaluators):
                    trainer.fit(algorithm, loop.batches_from(source), ckpt_path=self.resume, weights_only=True)
        finally:
            algorithm.trainer, algorithm._steps_through_lightning = None, True
        loop.raise_any_failure()


def _pack_for_other_learners(engine: "Engine", algorithm: Algorithm, env: Task, resume: Path | None) -> bytes:
    """They get their weights from the first learner as training starts."""
    engine = copy.copy(engine)
    engine.loggers, engine.tensorboard, engine.wandb, engine._given = (), False, False, {}
    return processes.pack(partial(_follow, engine, algorithm.replace() if algorithm.spaces else algorithm, env, resume))


def _follow(
    engine: "Engine", algorithm: Algorithm, env: Task, resume: Path | None, rank: int, path: Path
) -> Callable[[], None]:
    checkpoint = None if resume is None else storage.read_checkpoint(resume)
    learner = _Learner(engine, algorithm, env, path, resume, checkpoint, rank)

    def train() -> None:
        with torch_threads(engine.threads), quiet_lightning():
            learner.train([])

    return train
