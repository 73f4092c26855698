"""The life of a run inside the Trainer: feed it batches, and evaluate, log and save on the frame clock."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning
import torch
from lightning import LightningModule, Trainer
from tensordict import TensorDict

from lightrl import storage
from lightrl.collect.source import Delivery, Setup, Source
from lightrl.config import serialization
from lightrl.console.plain import Console
from lightrl.distributed import collectives
from lightrl.distributed.pool import Interrupted
from lightrl.engine import checkpoints
from lightrl.engine.evaluators import Evaluators, Snapshot
from lightrl.engine.metrics import MetricsFile, Tally, column_name, columns
from lightrl.engine.preparation import Intervals
from lightrl.engine.run import Run
from lightrl.engine.signals import StopSignals
from lightrl.errors import RunError
from lightrl.runtime import text
from lightrl.runtime.seeding import derive_seed, global_state, restore_globals

if TYPE_CHECKING:
    from lightrl.engine.engine import Engine


@dataclass
class Milestones:
    """The frame counts at which things were last done, and their results. A checkpoint holds these."""

    evaluated: int = 0  # whose result is `evaluation`
    submitted: int = 0  # ahead of that while evaluators are at work
    logged: int = 0
    numbered: int = 0
    best_frames: int | None = None
    best_return: float | None = None
    evaluation: dict[str, Any] | None = None

    def note_score(self, frames: int, score: float) -> bool:
        """Returns whether it is the best so far."""
        if is_best := math.isfinite(score) and (self.best_return is None or score >= self.best_return):
            self.best_frames, self.best_return = frames, score
        return is_best


class Loop(lightning.Callback):
    """Several learners each run one, on the same clock and to the same decisions. Only the first writes files."""

    def __init__(
        self,
        run: Run,
        engine: "Engine",
        setup: Setup,
        intervals: Intervals,
        console: Console,
        evaluators: Evaluators,
        rank: int,
    ) -> None:
        self.evaluators, self.rank, self.supervision = evaluators, rank, setup.supervision
        self.run, self.engine, self.env, self.every = run, engine, setup.env, intervals
        self.algorithm, self.clock, self.console, self.signals = run.algorithm, run.clock, console, StopSignals()
        self.supervision.say, self.supervision.stopping = run.say, lambda: self.signals.received is not None
        self.tally, self.last = Tally(), Milestones()
        self._resumed: dict[str, Any] = {}
        self._started = time.perf_counter()
        self._published: set[str] = set()
        self._books_closed = False
        self._saved_frames: int | None = None
        self._restarts = 0
        self._hurried = False  # by a signal or a failure, so that evaluation waits for the resumed run
        self._failure: Exception | None = None

    @property
    def seconds(self) -> float:
        return self._resumed.get("seconds", 0.0) + time.perf_counter() - self._started

    def batches_from(self, source: Source) -> "Feed":
        self.source = source
        return Feed(self)

    def next_batch(self) -> TensorDict | None:
        """None ends the run: a source has failed, or a signal came while it was stuck."""
        own = None
        try:
            own = self.source.fetch()
        except Interrupted:
            pass
        except Exception as error:
            self._failure = error
        news = own and replace(own, batch=None, rollouts=[])
        everyones, failed, restarts = zip(
            *collectives.gather((news, bool(self._failure), self.supervision.restarts)), strict=True
        )
        self._restarts = sum(restarts)
        if own is None or None in everyones:
            self._failure = self._failure or (
                RunError("Another learner failed.") if any(failed) and not self.rank else None
            )
            self._hurried = self.algorithm.trainer.should_stop = True
            self._books_closed = self.clock.frames == (self._saved_frames or self._first_frames)  # nothing to add
            return None
        for rank, delivery in enumerate(everyones):
            self._absorb(own if rank == self.rank else delivery)
        return own.batch

    def raise_any_failure(self) -> None:
        if self._failure is not None:
            if self._saved_frames is not None:
                self.console.command(f"lightrl fit --resume {text.quoted(str(self.run.folder))}")
            raise self._failure

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.install()
        if not self.rank:
            self.metrics = MetricsFile(self.run.folder / storage.METRICS, self.clock.frames)
            checkpoints.remove_leftovers(self.run.folder / storage.CHECKPOINTS)
        self.evaluators.start()
        for lost in dict.fromkeys(filter(None, collectives.gather(self.source.start(self._resumed.get("source"))))):
            self.run.say(lost)
        self.signals.install()  # Ray puts in its own
        self._first_frames = self.clock.frames
        self._row_started, self._rate_from = time.perf_counter(), self.clock.frames
        self._counted = trainer.global_step, self.clock.updates
        self.console.start_progress(self.clock, [] if self.rank else self.metrics.earlier_rows)
        if "generators" in self._resumed:  # last, since starting the source draws from them
            restore_globals(self._resumed["generators"])

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        clock, every, last = self.clock, self.every, self.last
        if clock.updates == self._counted[1]:  # a training_step that steps Lightning's optimisers itself
            clock.updates += trainer.global_step - self._counted[0]
        elif trainer.global_step == self._counted[0]:  # steps that Lightning never saw, for which ModelCheckpoint waits
            progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
            progress.total.completed += clock.updates - self._counted[1]
        self._counted = trainer.global_step, clock.updates
        if clock.crossed(every.evaluation, last.submitted) or clock.crossed(every.checkpoint, last.numbered):
            self._pause()
        stopping, signalled = zip(*collectives.gather((trainer.should_stop, self.signals.received)), strict=True)
        self._hurried = any(signalled)
        trainer.should_stop = any(stopping) or clock.spent or self._hurried
        self._keep_books(trainer, final=trainer.should_stop)
        self.console.tick()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._books_closed:  # a callback stopped the run between batches
            self._keep_books(trainer, final=True)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        assert self.algorithm.spaces is not None
        self.tally.add_records(self.algorithm.take_records())
        first, *others = collectives.gather({"source": self.source.state_dict(), "generators": global_state()})
        checkpoint[storage.KEY] = {
            "format_version": storage.FORMAT_VERSION,
            "algorithm": serialization.encode(self.algorithm),
            "env": serialization.encode(self.env),
            "env_package": self.env.package,
            "spaces": self.algorithm.spaces.to_plain(),
            "clock": asdict(self.clock),
            "run": {
                "seed": self.engine.seed,
                "seconds": self.seconds,
                "milestones": asdict(self.last),
                "tally": self.tally.state_dict(),
                **first,
                "other_learners": others,
            },
        }

    def restore(self, checkpoint: dict[str, Any], path: Path) -> list[str]:
        """Takes back what `on_save_checkpoint` stored of the run. Returns what the user should be told."""
        self._resumed = dict(checkpoint[storage.KEY]["run"])
        others, notices = self._resumed.get("other_learners", []), []
        if self.rank:
            del self._resumed["source"], self._resumed["generators"]
            self._resumed |= others[self.rank - 1] if self.rank <= len(others) else {}
        if len(others) + 1 != self.engine.learners:
            notices.append("The number of learners has changed, so their episodes and replay start afresh.")
            self._resumed["source"] = None
        self.last = Milestones(**self._resumed["milestones"])
        self.tally.load_state_dict(self._resumed["tally"])
        if not (self.run.folder / storage.CHECKPOINTS / "best.ckpt").exists():  # continued in a new folder
            self.last.best_frames = self.last.best_return = None
        if serialization.encode(self.env) != checkpoint[storage.KEY]["env"]:
            self._resumed["source"] = None
            notices.append("The environments start new episodes, because their settings changed.")
        if len(others) + 1 == self.engine.learners and self.algorithm.replay_state() is not None:
            bulks = checkpoints.read_bulk(path, self.clock.frames, self.engine.learners)
            if bulks is None:
                notices.append("Replay starts empty: its file is damaged, or gone, as for all but the last checkpoint.")
            else:
                self.algorithm.load_replay_state(bulks[self.rank])
        return notices

    def conclude(self) -> dict[str, Any]:
        summary = self._summary()
        storage.write_json(self.run.folder / storage.SUMMARY, summary)
        self.run._announce("on_finish", summary)
        self.console.finish(summary, needs_trust=self._needs_trust())
        return summary

    def report_already_finished(self) -> dict[str, Any]:
        self.run.say(f"This run has already had its {self.clock.budget:,} frames. To extend it, raise --frames.")
        if storage.run_folder_of(self.run.folder / storage.CHECKPOINTS / "last.ckpt") and self._summary_is_stale():
            return self.conclude()  # it was killed between its last checkpoint and its summary
        return self._summary()

    def _summary_is_stale(self) -> bool:
        path = self.run.folder / storage.SUMMARY
        return not path.is_file() or json.loads(path.read_bytes())["frames"] != self.clock.frames

    def _needs_trust(self) -> bool:
        """Whether opening the run may take code that only its recipe or script has."""
        return serialization.mentions_user_code(serialization.encode([self.algorithm, self.env])) or bool(
            self.env.registration
        )

    def _summary(self) -> dict[str, Any]:
        return {
            "format_version": storage.FORMAT_VERSION,
            "status": "finished" if self.clock.spent else "interrupted" if self.signals.received else "stopped",
            "folder": str(self.run.folder),
            **asdict(self.clock),
            "seconds": round(self.seconds, 3),
            "train_return": self.tally.recent_return,
            "best_return": self.last.best_return,
            "best_frames": self.last.best_frames,
            "evaluation": self.last.evaluation,
            "evaluation_frames": self.last.evaluated if self.last.evaluation else None,
        }

    def _absorb(self, delivery: Delivery) -> None:
        self.clock.frames += delivery.frames
        self.clock.updates += delivery.updates
        self.tally.add_records(delivery.metrics)
        self.tally.add_episodes(delivery.episodes)
        for rollout in delivery.rollouts:
            self.run._announce("on_rollout", rollout)
        for episode in delivery.episodes:
            self.clock.episodes += 1
            self.run._announce("on_episode", episode)

    def _pause(self) -> None:
        for delivery in self.source.pause():
            self._absorb(delivery)

    def _keep_books(self, trainer: Trainer, *, final: bool) -> None:
        """Does whatever is due."""
        clock, every, last = self.clock, self.every, self.last
        if final:
            self._pause()
            self._books_closed = True
        may_evaluate = every.evaluation is not None and clock.frames > last.submitted
        may_evaluate &= clock.spent or not self._hurried
        evaluating = may_evaluate and (final or clock.crossed(every.evaluation, last.submitted))
        evaluating_here = evaluating and not self.evaluators
        numbering = clock.crossed(every.checkpoint, last.numbered)
        last.submitted = clock.frames if evaluating else last.submitted
        score = self._evaluate() if evaluating_here else None
        if clock.frames > last.logged and (final or evaluating or clock.crossed(every.log, last.logged)):
            self._log(trainer, evaluating_here)
        if final and self.evaluators and not self._hurried:  # before a wait that may be long, or may fail
            self._save(trainer, [])
        late_best = bool(self.evaluators) and self._meet_evaluators(trainer, submit=evaluating, final=final)
        if every.evaluation is None and (final or numbering):
            score = self.tally.recent_return
        copies = []
        if (score is not None and last.note_score(clock.frames, score)) or (final and last.best_return is None):
            copies.append("best.ckpt")
        if evaluating_here and last.evaluation is not None:
            self.console.evaluation(clock.frames, last.evaluation, is_best=bool(copies))
        if numbering:
            last.numbered = clock.frames
            copies.append(checkpoints.numbered_name(clock.frames))
        if copies or final or late_best:  # last.ckpt records which is best
            self._save(trainer, copies)

    def _evaluate(self) -> float:
        engine, results = self.engine, {}
        if not self.rank:
            results = self.algorithm.evaluate(
                self.env, engine.eval_episodes, self._evaluation_seed(), greedy=True, max_steps=engine.eval_max_steps
            )
        return self._take_results(self.clock.frames, collectives.gather(results)[0])

    def _evaluation_seed(self) -> int:
        return derive_seed(self.engine.seed, "evaluation", self.clock.frames)

    def _take_results(self, frames: int, results: dict[str, Any]) -> float:
        self.last.evaluated, self.last.evaluation = frames, results
        self.run._announce("on_evaluation", results)
        return self.algorithm.score(results)

    def _meet_evaluators(self, trainer: Trainer, *, submit: bool, final: bool) -> bool:
        """Hands them a snapshot, and books their results at the frames of theirs. Returns whether any was the best."""
        folder, any_best = self.run.folder / storage.CHECKPOINTS, False
        if submit:
            path = checkpoints.save_snapshot(trainer, folder, self.clock.frames)
            self.evaluators.submit(Snapshot(self.clock.frames, path, self._evaluation_seed()))
        for snapshot, results in self.evaluators.results(
            all_of_them=final, unless=lambda: self._hurried or self.signals.received
        ):
            is_best = self.last.note_score(snapshot.frames, self._take_results(snapshot.frames, results))
            cells = columns("eval", results)
            self.metrics.amend(snapshot.frames, cells)
            self._publish(trainer, cells, snapshot.frames)
            self.console.evaluation(snapshot.frames, results, is_best=is_best)
            if is_best:
                self.run._announce("on_checkpoint", snapshot.path.replace(folder / "best.ckpt"))
                any_best = True
        return any_best

    def _log(self, trainer: Trainer, with_evaluation: bool) -> None:
        clock, now = self.clock, time.perf_counter()
        self.tally.add_records(self.algorithm.take_records())
        row: dict[str, float] = {
            "frames": clock.frames,
            "seconds": round(self.seconds, 3),
            "updates": clock.updates,
            "episodes": clock.episodes,
            "frames_per_second": round((clock.frames - self._rate_from) / (now - self._row_started)),
            **self.tally.take(),
            **({"workers/restarts": self._restarts} if self._restarts else {}),
            **{f"schedule/{name}": self.algorithm.now(rate) for name, rate in self.algorithm.schedules().items()},
            **columns("eval", (with_evaluation and self.last.evaluation) or {}),
        }
        logged = {name: value for name, value in trainer.callback_metrics.items() if name not in self._published}
        by_self_log = {column_name(name): float(value) for name, value in logged.items()}
        self.last.logged = self._rate_from = clock.frames
        self._row_started = now
        if not self.rank:
            self.metrics.append(row | by_self_log)
        self._publish(trainer, row, clock.frames, by_self_log)
        self.run._announce("on_metrics", row | by_self_log)

    def _publish(
        self, trainer: Trainer, cells: dict[str, float], frames: int, by_self_log: dict[str, float] | None = None
    ) -> None:
        """To Lightning's callbacks, which already have what came by `self.log`, its loggers, and the console."""
        self._published.update(cells)
        trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in cells.items()})
        cells = cells | (by_self_log or {})
        for logger in trainer.loggers:
            logger.log_metrics({"frames": frames} | cells, step=frames)
        self.console.row(cells)

    def _save(self, trainer: Trainer, copies: list[str]) -> None:
        folder, frames = self.run.folder / storage.CHECKPOINTS, self.clock.frames
        bulk = None if frames == self._saved_frames else self.algorithm.replay_state()  # it may be gigabytes
        paths = checkpoints.save(trainer, folder, frames, bulk, copies)
        self._saved_frames = frames
        self.console.event(frames, "checkpoint", ", ".join(path.name for path in paths))
        for path in paths:
            self.run._announce("on_checkpoint", path)


class Feed:
    """The Trainer's data. An epoch lasts until the next evaluation, so EarlyStopping and ModelCheckpoint act on each.

    It claims a length because Lightning reads ahead of data that has none, which would make on-policy batches stale.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def __len__(self) -> int:
        return 2**53

    def __iter__(self) -> Iterator[TensorDict]:
        evaluated = self._loop.last.evaluated
        while self._loop.last.evaluated == evaluated and (batch := self._loop.next_batch()) is not None:
            yield batch
