"""One call of `Engine.fit`: find the folder and the checkpoint, plan, train, and conclude."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightrl.algorithms.base import Algorithm
from lightrl.aliases import Plain
from lightrl.config import serialization, trust
from lightrl.config.configurable import Configurable
from lightrl.console.choosing import make_console
from lightrl.diagnosis import findings_in
from lightrl.distributed import processes
from lightrl.engine.learners import other_learners
from lightrl.engine.lightning_trainer import tamed_lightning
from lightrl.engine.overrides import refuse_unused_code
from lightrl.engine.plan import make_plan
from lightrl.engine.resuming import Resumption
from lightrl.engine.run import Events, Run
from lightrl.engine.session import Session
from lightrl.engine.settings import EngineSettings
from lightrl.engine.starting import adopt_networks
from lightrl.envs import simulators
from lightrl.envs.factory import Task
from lightrl.errors import option
from lightrl.fast import switch
from lightrl.policies.base import Policy
from lightrl.runtime import devices, notes, text
from lightrl.runtime.seeding import fork_rng
from lightrl.runtime.streams import forgiving_output
from lightrl.storage import files, folder, layout
from lightrl.storage.description import Description, Origin, project_for
from lightrl.storage.experiment import Experiment, describe_task
from lightrl.storage.metrics_file import read_metrics


def fit(
    settings: EngineSettings, algorithm: Algorithm, env: Task, resume: Any, origin: Origin, owner: Configurable
) -> Plain:
    """`owner` is where the settings came from. It has hooks, and is recorded in the config."""
    with ExitStack() as stack:
        stack.enter_context(fork_rng(0))
        stack.enter_context(forgiving_output())
        stack.enter_context(simulators.one_of_each())
        if (environment := env.environment) is not None:
            stack.callback(setattr, environment, "home", environment.home)
            environment.home = os.getcwd()
        path, checkpoint, in_place = _find_run(settings, algorithm, env, resume, origin, stack)
        project = project_for(origin, env, checkpoint and layout.run_folder_of(checkpoint))
        resumed, kept = None if checkpoint is None else Resumption.read(checkpoint.absolute()), {}
        if resumed is not None:
            resumed.keep_settings(algorithm)
            kept = settings.to_keep(resumed.engine_settings())
            settings = replace(settings, **kept)
        adopted = adopt_networks(settings.init_from if resumed is None else None, algorithm)
        as_given = experiment = Experiment.of(algorithm, env, project)
        if resumed is not None:
            experiment = resumed.compare(as_given)
        eval_env = None
        if settings.eval_env is not None:
            settings = replace(settings, eval_env=algorithm.problem.task(settings.eval_env))
            eval_env = describe_task(settings.eval_env, project)

        others = _pack_for_other_learners(settings, algorithm, env, experiment, resumed)
        has_weights = algorithm.spaces is not None and resumed is None
        session = _prepare(settings, algorithm, env, experiment, resumed, path.absolute(), stack, owner=owner)
        session.vitals |= {"started_trained": True} if has_weights else {}
        refuse_unused_code([algorithm, *_made_by(algorithm), owner, *settings.callbacks])
        setup, run = session.plan.setup, session.run
        if setup.clock.spent and not session.evaluation.is_behind:
            return _report_already_finished(session, path)

        if not in_place:
            path = folder.create(path, stack, fresh_name=settings.out is None and resume is None)
            run.folder = path.absolute()
        resolved = kept | {
            "frames": setup.clock.budget,
            "workers": setup.workers,
            "num_envs": setup.num_envs,
            "out": path,
        }
        parts, is_changed = {"algorithm": algorithm, "env": env, "engine": owner}, bool(resumed and resumed.differences)
        session.description = Description(
            run.folder, parts, resolved, experiment, origin, project, is_changed=is_changed, eval_env=eval_env
        )
        session.description.write()
        if checkpoint is not None:
            folder.take_metrics(path, checkpoint)

        session.notices[:0] = [*origin.notices, *adopted]
        stack.callback(lambda: as_given.was_left_as(Experiment.of(algorithm, env, project)))
        with other_learners(others, run.folder, session.plan.learners):
            _train(session, path)
        summary = _conclude(session, path)
    session.signals.pass_on()
    return summary


def _made_by(algorithm: Algorithm) -> list[object]:
    """Its parts that a user may subclass."""
    policies = [each for each in algorithm.modules() if isinstance(each, Policy)]
    return [*policies, getattr(getattr(algorithm, "replay", None), "sampler", None)]


def _find_run(
    settings: EngineSettings, algorithm: Algorithm, env: Task, resume: Any, origin: Origin, stack: ExitStack
) -> tuple[Path, Path | None, bool]:
    """The run's folder, the checkpoint to resume, and whether the run is already there. If so, it is locked."""
    name = origin.name or f"{type(algorithm).__name__}-{env}"
    if resume == "auto":
        checkpoint = None
        path = settings.out or folder.name_by_settings(name, algorithm, env, settings.seed, project_for(origin, env))
    else:
        checkpoint = None if resume is None else layout.find_checkpoint(resume)
        path = folder.choose(settings.out, checkpoint, name)
    in_place = resume is not None and (path / layout.CONFIG).exists()
    if in_place:
        stack.enter_context(folder.locked(path.absolute()))
    return path, folder.find_own_run(path, algorithm, env) if resume == "auto" else checkpoint, in_place


def _prepare(
    settings: EngineSettings,
    algorithm: Algorithm,
    env: Task,
    experiment: Experiment,
    resumed: Resumption | None,
    path: Path,
    stack: ExitStack,
    *,
    owner: Configurable | None = None,
    rank: int = 0,
) -> Session:
    """The first learner owns the console, the files and the run's hooks. Any others only keep step with it."""
    stack.enter_context(switch.fast_paths(settings.fast_paths))
    console = make_console(settings.console and not rank)

    def tell(note: notes.Note) -> None:
        if settings.console or rank or note.topic == notes.NEW_EPISODES:
            console.note(algorithm.clock.frames, note.message)
        else:  # what may be a fault of the environment's must not go unheard
            warnings.warn(note.message, stacklevel=2)

    stack.enter_context(notes.sent_to(tell))
    plan = make_plan(settings, algorithm, env, None if resumed is None else resumed.checkpoint, rank)
    stack.enter_context(devices.torch_threads(plan.threads))
    events = Events(
        Run(algorithm, path, console, settings.seed), [algorithm] if rank else [algorithm, owner, *settings.callbacks]
    )
    return Session(plan, events, experiment, resumed)


def _train(session: Session, shown_path: Path) -> None:
    plan, console = session.plan, session.events.console
    notices = [*(session.resumed.notices if session.resumed else ()), *plan.notices, *session.notices]
    console.begin(session.algorithm, plan.setup, session.envs.make_source(), plan.learners, shown_path, notices)
    try:
        with tamed_lightning(), closing(console), ExitStack() as stack:
            session.train(stack)
        if session.events.failure is not None:
            raise session.events.failure
    except Exception:
        if session.checkpoints.saved_at is not None:
            console.command(f"lightrl fit --resume {text.quoted(shown_path)}")
        raise


def _conclude(session: Session, shown_path: Path) -> Plain:
    run, env = session.run, session.plan.setup.env
    summary = session.summary(shown_path)
    summary["findings"] = findings_in(read_metrics(run.folder), layout.read_config(run.folder), summary)
    files.write_json(run.folder / layout.SUMMARY, summary)
    if summary["status"] == "finished" and not summary["updates"]:
        run.say(
            "The budget ended before the first update, so nothing was learned. Raise frames, or lower warmup_frames."
        )
    session.events.announce("on_finish", summary)
    if session.events.failure is not None:
        raise session.events.failure
    with trust.distrusting(run.folder):
        needs_trust = serialization.needs_trust(serialization.encode([run.algorithm, env]))
    session.events.console.finish(summary, needs_trust=needs_trust or bool(env.registration))
    return summary


def _report_already_finished(session: Session, shown_path: Path) -> Plain:
    run, resumed = session.run, session.resumed
    run.say(f"This run has already had its {run.clock.budget:,} frames. To extend it, raise {option('frames')}.")
    if resumed is not None and resumed.differences:
        run.say(f"Its results are from before these changes: {resumed.describe_differences()}.")
        session.evaluation.load_state_dict(resumed.checkpoint.run["evaluation"])
        session.metrics.load_state_dict(resumed.checkpoint.run["log"])
    stored = layout.read_summary(run.folder) or {}
    was_concluded = stored.get("frames") == run.clock.frames
    if (run.folder / layout.CONFIG).is_file() and not was_concluded:  # it was killed after its last checkpoint
        return _conclude(session, shown_path)
    return session.summary(shown_path) | {"vitals": stored.get("vitals", {}), "findings": stored.get("findings", [])}


def _pack_for_other_learners(
    settings: EngineSettings, algorithm: Algorithm, env: Task, experiment: Experiment, resumed: Resumption | None
) -> bytes:
    """They get their weights from the first learner as training starts."""
    if settings.learners == 1:
        return b""
    settings = replace(settings, loggers=(), tensorboard=False, wandb=False)
    algorithm = algorithm.replace() if algorithm.spaces else algorithm
    checkpoint, differences = (resumed.checkpoint.path, resumed.differences) if resumed else (None, [])

    def follow(rank: int, path: Path) -> Callable[[], None]:
        own = None if checkpoint is None else replace(Resumption.read(checkpoint), differences=differences)
        with ExitStack() as stack:
            session = _prepare(settings, algorithm, env, experiment, own, path, stack, rank=rank)

        def train() -> None:
            with devices.torch_threads(session.plan.threads), switch.fast_paths(settings.fast_paths):
                _train(session, path)

        return train

    return processes.pack(follow)
