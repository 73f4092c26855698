"""The life of a run inside the Trainer: feed it batches, and evaluate, log and save on the frame clock."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
from lightning import LightningModule, Trainer
from tensordict import TensorDict

from lightrl.aliases import Plain, StateDict
from lightrl.collect.source import CollectedBatch
from lightrl.config import serialization
from lightrl.distributed import collectives
from lightrl.distributed.pool import Interrupted
from lightrl.engine import lightning_trainer, trackers
from lightrl.engine.checkpointing import Checkpointer
from lightrl.engine.converting import network_settings
from lightrl.engine.environments import TrainingEnvs
from lightrl.engine.evaluation import Evaluation
from lightrl.engine.metrics_log import SHARES, MetricsLog
from lightrl.engine.plan import RunPlan
from lightrl.engine.resuming import Resumption
from lightrl.engine.run import Events
from lightrl.engine.vitals import measure_vitals
from lightrl.errors import NotFinite, RunError
from lightrl.fast import switch
from lightrl.fast.networks import with_fast_paths
from lightrl.networks.modes import FrozenParts
from lightrl.optim.compiled import CompiledUpdates
from lightrl.optim.schedulers import Schedulers
from lightrl.rewards.pipeline import returns_in
from lightrl.runtime.seeding import global_state, restore_globals
from lightrl.runtime.signals import Aborted, StopSignals
from lightrl.runtime.stopwatch import shares
from lightrl.storage import layout, migrations
from lightrl.storage.checkpoint import Checkpoint
from lightrl.storage.description import Description
from lightrl.storage.experiment import Experiment

# The methods that Python calls from one graph to the next. While all are lightrl's own, no graph needs checking.
_BETWEEN_GRAPHS = (
    *("training_step", "transfer_batch_to_device", "update", "track_observations", "annotate", "learn", "run_update"),
    *("minibatches", "shuffled", "prioritize", "update_targets", "target_pairs", "set_exploration", "now"),
)


class Session(lightning.Callback):
    """Several learners each run one, on the same clock and to the same decisions. Only the first writes files."""

    def __init__(self, plan: RunPlan, events: Events, experiment: Experiment, resumed: Resumption | None) -> None:
        self.plan, self.events, self.experiment, self.resumed = plan, events, experiment, resumed
        self.run, self.algorithm, self.clock = events.run, events.run.algorithm, events.run.clock
        self._hears_rollouts = events.is_heard("on_rollout")
        setup = replace(plan.setup, rollouts_wanted=self._hears_rollouts)
        self.run.envs._ask = self.envs = TrainingEnvs(self.algorithm, setup, is_resumed=resumed is not None)
        self.signals = StopSignals()
        plan.setup.supervision.say = self.run.say
        plan.setup.supervision.stopping = lambda: self.signals.received is not None
        self.metrics = MetricsLog(plan, events)
        self._turn_to = self.metrics.stopwatch.turn_to
        self.checkpoints = Checkpointer(plan, events)
        self.evaluation = Evaluation(plan, events, self.metrics, self.checkpoints, self.envs)
        self.description: Description | None = None
        self._started, self._seconds_before = time.perf_counter(), 0.0
        self._stored_learner: StateDict = {}
        self._first_frames = self.clock.frames
        self.vitals: Plain = {}  # for a diagnosis
        self._is_open = False  # whether there may be work to save
        self._hurried = False  # by a signal or a failure, so that evaluation waits for the resumed run
        self.notices = [] if resumed is None else self._restore(resumed)

    @property
    def seconds(self) -> float:
        return self._seconds_before + time.perf_counter() - self._started

    def train(self, stack: ExitStack) -> None:
        """`stack` takes whatever must be undone afterwards."""
        settings, algorithm, folder = self.plan.settings, self.algorithm, self.run.folder
        collectives.gather(FrozenParts.of(algorithm))[0].apply(algorithm)
        self._stack, self._frozen = stack, FrozenParts.of(algorithm)
        if self.resumed is not None and (at_start := self.resumed.checkpoint.frozen.get("at_start")):
            algorithm.frozen_as_built.changed(at_start).apply(algorithm)  # the stored optimisers were made for these
        self._frozen_at_start = FrozenParts.of(algorithm)
        loggers = trackers.open_loggers(
            folder, self.clock.frames, stack, tensorboard=settings.tensorboard, wandb=settings.wandb
        )
        trainer = lightning_trainer.make_trainer(
            self.plan.learners,
            settings.precision,
            [lightning_trainer.AtStart(self._begin), *settings.callbacks, self],
            [*settings.loggers, *loggers],
            folder,
            self.events.fail,
        )
        lightning_trainer.attach(algorithm, trainer, stack)
        stack.enter_context(self.signals)
        stack.enter_context(closing(self.envs))
        stack.enter_context(closing(self.evaluation.evaluators))
        resume = None if self.resumed is None else self.resumed.checkpoint.path
        trainer.fit(algorithm, Feed(self), ckpt_path=resume, weights_only=True)

    def _begin(self, trainer: Trainer) -> None:
        """Before the `on_train_start` of any callback."""
        algorithm = self.algorithm
        self.signals.install()
        self._frozen.apply(algorithm)
        lightning_trainer.keep_off_our_names(trainer, self.checkpoints.folder)
        on_start = partial(self.events.announce, "on_start")
        if lightning_trainer.follow_changes(trainer, on_start, is_resumed=self.resumed is not None):
            self._frozen_at_start = FrozenParts.of(algorithm)
        if self.events.failure is not None:
            raise self.events.failure
        configs = trainer.lr_scheduler_configs
        algorithm.updater.schedulers = Schedulers([(each.scheduler, each.interval, each.frequency) for each in configs])
        if self.resumed is not None:
            algorithm.updater.schedulers.load_state_dict(self.resumed.checkpoint.run["schedulers"])
            for optimizer in algorithm.updater.of_novelty(algorithm):
                moments = self.resumed.checkpoint.run.get("novelty_moments", {})
                optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        if self.plan.settings.precision != "32-true":
            lightning_trainer.keep_outputs_precise(algorithm, self._stack)
        if self.plan.setup.compiled and algorithm.updater.through_lightning:
            self.run.say("The update runs eagerly, because several learners, a precision or a hook have a part in it.")
        elif self.plan.setup.compiled:
            algorithm.updater.graphs = CompiledUpdates(algorithm, self.run.say, self.plan.setup.compiled_from)
            if self.resumed is not None and not self.resumed.differences:
                algorithm.updater.graphs.load_state_dict(self.resumed.checkpoint.run)
        self._stack.enter_context(with_fast_paths(algorithm))
        self._stack.callback(switch.seal_anew, False)
        self._joins_batches = switch.is_on() and not lightning_trainer.must_see_batches(trainer, algorithm, self)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.resumed is not None and not self.resumed.scores_compare:
            self.checkpoints.set_best_aside()
        self.checkpoints.start(self.evaluation.evaluators.pending)
        self.evaluation.evaluators.start()
        self.envs.follow_first_learner()
        self.envs.ensure_started()
        for each in dict.fromkeys(filter(None, collectives.gather(self.envs.lost))):
            self.run.say(each)
        self.signals.install()  # Ray puts in its own
        self.metrics.start(self._stack)
        self._steps = lightning_trainer.StepCounter(trainer, self.clock)
        if "generators" in self._stored_learner:  # last, since starting the source draws from them
            restore_globals(self._stored_learner["generators"])
        self._is_open = True
        if self.evaluation.record.is_owed or self.clock.spent:
            self._keep_books(trainer, final=self.clock.spent)

    def next_batch(self) -> TensorDict | None:
        """None ends the run: a hook asked for that, something failed, or a signal came while the source was stuck."""
        own, events = None, self.events
        self._seal()
        self.envs.follow_first_learner()
        if not (events.failure or events.stop_was_asked):
            self._turn_to("collection")
            with events.holding_back(exit_by=self.plan.setup.env), suppress(Interrupted):
                own = self.envs.source.fetch()
            self._turn_to("other")
        news = own and replace(own, batch=None, rollouts=[])
        mine = news, events.failure is not None, events.stop_was_asked, self.plan.setup.supervision.restarts
        everyones, failed, asked, restarts = zip(*collectives.gather(mine), strict=True)
        self.metrics.restarts = sum(restarts)
        if own is None or None in everyones:
            self._hear_of_failures(failed)
            self._hurried = any(failed) or not any(asked)
            self.algorithm.trainer.should_stop = True
            has_news = self.clock.frames != (self.checkpoints.saved_at or self._first_frames)
            self._is_open &= has_news or not self._hurried
            return None
        for rank, delivery in enumerate(everyones):
            self._absorb(own if rank == self.plan.rank else delivery)
        self._turn_to("updates")
        return own.batch.clone() if own.batch.is_locked and not self._joins_batches else own.batch  # a hook may keep it

    def _seal(self) -> None:
        """A user's code has run, or may have."""
        switch.seal_anew(switch.is_shipped(self.algorithm, *_BETWEEN_GRAPHS))

    def _take_more_batches(self, trainer: Trainer) -> None:
        """Within this step of Lightning's, up to the first after which anything is due."""
        algorithm, clock, events, source = self.algorithm, self.clock, self.events, self.envs.source
        updater, device, turn_to, signals = algorithm.updater, algorithm.device, self._turn_to, self.signals
        last = min(clock.budget, self.metrics.due_at(), self.checkpoints.due_at(), self.evaluation.due_at())
        may_cycle = not events.is_heard("on_episode")  # which would be told late
        algorithm._current_fx_name = "training_step"  # by which `self.log` goes
        while clock.frames < last and not (signals.received or events.failure or events.stop_was_asked):
            if trainer.should_stop or lightning_trainer.has_logged(trainer):
                break
            try:
                if may_cycle and (episodes := algorithm._take_cycles(source, last - clock.frames - 1)):
                    self._absorb(CollectedBatch(episodes=episodes))
                turn_to("collection")
                delivery = source.fetch()
            except BaseException:
                with events.holding_back(exit_by=self.plan.setup.env), suppress(Interrupted):
                    raise
                break
            self._absorb(delivery)
            if not delivery.batch.is_locked:  # so it is not the work of graphs alone
                switch.break_seal()
            turn_to("updates")
            algorithm.training_step(algorithm.transfer_batch_to_device(delivery.batch, device, 0), 0)
            updater.check(algorithm)
            updater.schedulers.after_batch()
            if switch.state.seal is None:
                self._steps.reconcile()
            events.console.tick()
        self.metrics.restarts = self.plan.setup.supervision.restarts

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Any, *__: Any) -> None:
        self.algorithm.updater.check(self.algorithm)
        self._steps.reconcile()
        self.algorithm.updater.schedulers.after_batch()
        if self._joins_batches:
            self._take_more_batches(trainer)
            self._steps.reconcile()
        self._turn_to("other")
        switch.seal_anew(False)
        if self.evaluation.is_due() or self.checkpoints.is_due():
            self._pause()
        mine = trainer.should_stop or self.events.stop_was_asked, self.signals.received, self.events.failure is not None
        asked, signalled, failed = zip(*collectives.gather(mine), strict=True)
        self._hear_of_failures(failed)
        self._hurried = any(signalled) or any(failed)
        if final := any(asked) or self._hurried or self.clock.spent:
            self.vitals |= measure_vitals(self.algorithm, trainer.optimizers, batch)
        self._keep_books(trainer, final=final)
        self.events.console.tick()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_open:  # it was stopped between batches
            self._keep_books(trainer, final=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """An error in an update or in one of Lightning's hooks. Weights that have diverged are not worth keeping."""
        has_news = self._is_open and self.clock.frames != (self.checkpoints.saved_at or self._first_frames)
        if has_news and len(self.plan.learners) == 1 and not isinstance(exception, Aborted | NotFinite):
            self._hurried = True
            with suppress(Exception):  # the first error is the one to tell of
                if all(each.isfinite().all() for each in pl_module.parameters()):
                    self._keep_books(trainer, final=True)

    def _keep_books(self, trainer: Trainer, *, final: bool) -> None:
        """Does what is due: an evaluation, then the row that shows it, then the checkpoints that hold both."""
        evaluation, metrics, checkpoints = self.evaluation, self.metrics, self.checkpoints
        if final:
            self._pause()
            trainer.should_stop, self._is_open = True, False
        evaluating = evaluation.is_due(final=final and (self.clock.spent or not self._hurried))
        if not (final or evaluating or metrics.is_due() or checkpoints.is_due() or evaluation.evaluators.pending):
            return
        self._mend_folder()

        results, is_best = None, False
        if evaluating and not evaluation.evaluators:
            if self._hurried and not self.clock.spent:
                evaluation.record.is_owed = True
            else:
                self._turn_to("evaluation")
                results, is_best = evaluation.run(final=final)
                self._turn_to("other")

        if final or evaluating or metrics.is_due():
            metrics.write_row(self.seconds, results)

        if evaluating and evaluation.evaluators:
            self._turn_to("saving")
            evaluation.hand_over()
        if final and evaluation.evaluators.pending and not self._hurried:  # before a wait that may be long
            self._save(is_best=False)
        self._turn_to("evaluation" if evaluation.evaluators else "other")
        late_best = evaluation.take_late_results(all_of_them=final, unless=self._cannot_wait)
        self._turn_to("other")
        if self.plan.eval_every is None and (final or checkpoints.is_due()) and metrics.recent_return is not None:
            is_best = evaluation.note_score(self.clock.frames, metrics.recent_return)

        # last.ckpt records which is best, and whether a failure has left an evaluation owed.
        if final or is_best or late_best or checkpoints.is_due() or evaluation.record.is_owed:
            self._save(is_best=is_best or (final and evaluation.record.best_score is None))

    def _save(self, *, is_best: bool) -> None:
        self._turn_to("saving")
        self.metrics.sync()
        self.checkpoints.save(is_best=is_best)
        self._turn_to("other")

    def _cannot_wait(self) -> bool:
        return self._hurried or self.signals.received is not None

    def _hear_of_failures(self, failed: tuple[bool, ...]) -> None:
        if any(failed) and not self.plan.rank:
            self.events.fail(RunError("Another learner failed."))

    def _mend_folder(self) -> None:
        if self.description is not None and not self.description.is_intact():
            self.description.write()
            self.run.say(f"{self.run.folder} had been moved or emptied, and is being written anew.")

    def _absorb(self, delivery: CollectedBatch) -> None:
        self.clock.frames += delivery.frames
        self.clock.updates += delivery.updates
        self.metrics.add(delivery.episodes, delivery.metrics)
        is_heard = self._hears_rollouts or (delivery.episodes and self.events.is_heard("on_episode"))
        if is_heard:
            self._steps.reconcile()
        for rollout in delivery.rollouts if self._hears_rollouts else ():
            self.events.announce("on_rollout", rollout)
        for episode in delivery.episodes:
            self.clock.episodes += 1
            self.events.announce("on_episode", episode)
        if is_heard:
            self._seal()

    def _pause(self) -> None:
        self._turn_to("collection")
        with self.events.holding_back():
            for delivery in self.envs.source.pause():
                self._absorb(delivery)
        self._turn_to("other")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: StateDict) -> None:
        algorithm, env, built = self.algorithm, self.plan.setup.env, self.algorithm.frozen_as_built
        assert algorithm.spaces is not None
        source = self.envs.last_state or self.envs.source.state_dict()
        returns = {name: each.cpu() for name, each in returns_in(algorithm).items()}
        learners = collectives.gather({"source": source, "generators": global_state(), "returns": returns})
        of_novelty = algorithm.updater.of_novelty(algorithm)
        self.checkpoints.weigh_environments([each["source"] for each in learners])
        Checkpoint(
            algorithm=serialization.encode(algorithm),
            env=serialization.encode(env),
            env_package=env.package,
            spaces=algorithm.spaces.to_plain(),
            clock=asdict(self.clock),
            frozen={
                "now": FrozenParts.of(algorithm).changes_from(built),
                "at_start": self._frozen_at_start.changes_from(built),
            },
            experiment=self.experiment.to_plain(),
            networks=network_settings(algorithm),
            first_given=algorithm._first_given,
            run={
                "seed": self.plan.settings.seed,
                "seconds": self.seconds,
                "evaluation": self.evaluation.state_dict(),
                "log": self.metrics.state_dict(),
                "checkpoints": {"numbered_at": self.checkpoints.numbered_at},
                "schedulers": algorithm.updater.schedulers.state_dict(),
                "novelty_moments": of_novelty[0].state_dict()["state"] if of_novelty else {},
                **(algorithm.updater.graphs.state_dict() if algorithm.updater.graphs else {}),
                "learners": learners,
                "env_changes": self.envs.state_dict(),
                "eval_env": self._eval_env_as_text(),
            },
        ).add_to(checkpoint)

    def _eval_env_as_text(self) -> str | None:
        return None if self.plan.settings.eval_env is None else str(self.plan.eval_env)

    def _restore(self, resumed: Resumption) -> list[str]:
        """Takes back what `on_save_checkpoint` stored of the run. Returns what the user should be told."""
        stored, rank, notices = resumed.checkpoint.run, self.plan.rank, resumed.consequences()
        self._seconds_before = stored["seconds"]
        self.evaluation.load_state_dict(stored["evaluation"])
        self.metrics.load_state_dict(stored["log"])
        self.checkpoints.numbered_at = stored["checkpoints"]["numbered_at"]
        self._stored_learner = dict(stored["learners"][rank]) if rank < len(stored["learners"]) else {}
        self.envs.load_state_dict(() if resumed.is_other_task else stored.get("env_changes", ()))
        if stored.get("eval_env") != self._eval_env_as_text():
            resumed.is_scored_otherwise = True
            notices.append("eval_env has changed, so the run's best score starts afresh.")
        if not resumed.scores_compare:
            self.evaluation.start_afresh()
            self.metrics.forget_episodes()
        if not (self.checkpoints.folder / layout.BEST).exists():  # continued in a new folder
            self.evaluation.record.best_frames = self.evaluation.record.best_score = None
        are_others = len(stored["learners"]) != len(self.plan.learners)
        if are_others:
            notices.append("The number of learners has changed, so their episodes and replay start afresh.")
        if are_others or resumed.is_other_task:
            self._stored_learner["source"] = None
        elif lost := self.checkpoints.restore_replay(resumed.checkpoint):
            notices.append(lost)
        self.envs.first_state = self._stored_learner.get("source")
        self._restore_returns()
        return notices

    def _restore_returns(self) -> None:
        """Any that belong to episodes which cannot go on are dropped by the first step of the new ones."""
        own = returns_in(self.algorithm)
        for name, returns in migrations.stored_returns(self._stored_learner).items() if own else ():
            if name in own and own[name].shape == returns.shape:
                own[name].copy_(returns)

    def summary(self, shown_path: Path) -> Plain:
        record = self.evaluation.record
        is_finished = self.clock.spent and not self.evaluation.is_behind
        return {
            "format_version": layout.FORMAT_VERSION,
            "status": "finished" if is_finished else "interrupted" if self.signals.received else "stopped",
            "folder": str(shown_path),
            **asdict(self.clock),
            "seconds": round(self.seconds, 3),
            SHARES: shares(self.metrics.stopwatch.read()),
            "train_return": self.metrics.recent_return,
            "best_return": record.best_score,
            "best_frames": record.best_frames,
            "evaluation": record.results,
            "evaluation_frames": record.results_frames if record.results else None,
            "vitals": self.vitals,
        }


class Feed:
    """The Trainer's data. An epoch lasts until the next evaluation, so EarlyStopping and ModelCheckpoint act on each.

    It claims a length because Lightning reads ahead of data that has none, which would make on-policy batches stale.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def __len__(self) -> int:
        return 2**53

    def __iter__(self) -> Iterator[TensorDict]:
        record = self._session.evaluation.record
        evaluated = record.results_frames
        while record.results_frames == evaluated and (batch := self._session.next_batch()) is not None:
            yield batch
