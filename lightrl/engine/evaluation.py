"""A run's evaluations: when they are due, what they found, and which was the best."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial

from lightrl.aliases import Results, StateDict
from lightrl.collect.episodes import summarize
from lightrl.collect.evaluation import CANNOT_OPEN
from lightrl.distributed import collectives
from lightrl.engine.checkpointing import Checkpointer
from lightrl.engine.environments import TrainingEnvs
from lightrl.engine.evaluators import Evaluators, evaluate
from lightrl.engine.metrics_log import MetricsLog
from lightrl.engine.plan import RunPlan
from lightrl.engine.run import Events
from lightrl.envs.simulators import InUse
from lightrl.envs.tensor_env import TensorEnv


@dataclass
class Record:
    """Frame counts, and results. A checkpoint holds these."""

    begun_at: int = 0  # ahead of `results_frames` while evaluators are at work
    results_frames: int = 0
    results: Results | None = None
    best_frames: int | None = None
    best_score: float | None = None
    is_owed: bool = False  # one was due as the run was stopped, so the resumed run begins with it
    episodes_scored: int = 0  # the clock's count, at the last score that depended on training's episodes


class Evaluation:
    def __init__(
        self, plan: RunPlan, events: Events, log: MetricsLog, checkpoints: Checkpointer, training: TrainingEnvs
    ) -> None:
        self._plan, self._events, self._log, self._checkpoints = plan, events, log, checkpoints
        self._algorithm, self._clock, self._training = events.run.algorithm, events.run.clock, training
        self.record = Record()
        self.evaluators = Evaluators(plan, self._algorithm, checkpoints.snapshot_path)
        self._must_be_alone = False
        self._say_once = cache(events.run.say)

    @property
    def is_behind(self) -> bool:
        return self.record.is_owed or bool(self.evaluators.pending)

    def due_at(self) -> float:
        """The frame at which it next needs a turn. Results from evaluators may come at any."""
        return 0 if self.is_behind else self._clock.next_multiple(self._plan.eval_every, self.record.begun_at)

    def is_due(self, *, final: bool = False) -> bool:
        every, record = self._plan.eval_every, self.record
        if every is None:
            return False
        return (
            record.is_owed
            or self._clock.crossed(every, record.begun_at)
            or (final and self._clock.frames > record.begun_at)
        )

    def run(self, *, final: bool) -> tuple[Results | None, bool]:
        """Evaluates here and now. Returns the results if there are any, and whether they are the best so far."""
        results, self.record.is_owed = None, True
        if not self._plan.rank:
            with self._events.holding_back(exit_by=self._plan.eval_env):
                results = self._score(final)
        if (results := collectives.gather(results)[0]) is None:  # it failed
            return None, False
        self.record.begun_at, self.record.is_owed = self._clock.frames, False
        return (results, self._take(self._clock.frames, results)) if results else (None, False)

    def _score(self, final: bool) -> Results:
        """Empty if there is no score to be had yet without harm to training."""
        play = partial(evaluate, self._algorithm, self._plan.eval_env, self._plan.settings)
        if not self._must_be_alone:
            try:
                return play()
            except InUse as refusal:
                if not final:
                    return self._watch(refusal.simulator)
                self._training.give_up()
                if self._plan.setup.env_changes:  # the scores so far were of the task as the run had changed it
                    self.record.best_score = None
                return play()
            except Exception as error:
                if CANNOT_OPEN not in getattr(error, "__notes__", ()):
                    raise
        ended = self._clock.episodes - self.record.episodes_scored
        if not (final or ended >= self._plan.setup.num_envs or self._training.can_be_saved()):
            return {}  # or no episode that is longer than the interval would ever end
        with self._training.closed():
            results = play()
        self.record.episodes_scored, self._must_be_alone = self._clock.episodes, True
        self._say_once("No more environments can be opened, so those of training are closed for each evaluation.")
        return results

    def _watch(self, simulator: TensorEnv) -> Results:
        self._say_once(
            "There is one simulator, so until the run ends its score is that of every row's latest training episodes. "
            "If a second can be made, set env.single_instance=False."
        )
        rows, ended = simulator.num_envs, self._clock.episodes - self.record.episodes_scored
        if len(simulator.latest) < rows or not ended:
            return {}
        self.record.episodes_scored = self._clock.episodes
        wanted = math.ceil(min(ended, self._plan.settings.eval_episodes) / rows)
        share = min(wanted, *map(len, simulator.latest.values()))
        return summarize([episode for some in simulator.latest.values() for episode in some[-share:]])

    def hand_over(self) -> None:
        """To the evaluators."""
        self.record.begun_at, self.record.is_owed = self._clock.frames, False
        self.evaluators.pending.append(self._clock.frames)
        self._checkpoints.save_snapshot()

    def take_late_results(self, *, all_of_them: bool, unless: Callable[[], bool]) -> bool:
        """Books them at the frames of their snapshots. Returns whether any was the best."""
        any_best = False
        with self._events.holding_back():
            for frames, results in self.evaluators.results(all_of_them=all_of_them, unless=unless):
                self._log.add_evaluation(frames, results)
                if self._take(frames, results):
                    self._checkpoints.make_best(self._checkpoints.snapshot_path(frames))
                    any_best = True
                self._checkpoints.snapshot_path(frames).unlink(missing_ok=True)
        return any_best

    def _take(self, frames: int, results: Results) -> bool:
        self.record.results_frames, self.record.results = frames, results
        self._events.announce("on_evaluation", results)
        before = self.record.best_score
        score = self._algorithm.problem.score(results)
        is_best = self.note_score(frames, score)
        self._algorithm.updater.schedulers.after_evaluation(score)
        self._events.console.evaluation(frames, results, is_best=is_best and score != before)  # a tie is no news
        return is_best

    def note_score(self, frames: int, score: float) -> bool:
        """Returns whether it is the best so far."""
        record = self.record
        if is_best := math.isfinite(score) and (record.best_score is None or score >= record.best_score):
            record.best_frames, record.best_score = frames, score
        return is_best

    def start_afresh(self) -> None:
        """Earlier scores were another experiment's."""
        self.record = Record(self.record.begun_at, is_owed=self.record.is_owed)
        self.evaluators.pending.clear()

    def state_dict(self) -> StateDict:
        return asdict(self.record) | {"pending": list(self.evaluators.pending)}

    def load_state_dict(self, state: StateDict) -> None:
        self.record = Record(**{name: value for name, value in state.items() if name != "pending"})
        self.record.is_owed &= self._plan.eval_every is not None
        if self.evaluators:
            snapshots = state.get("pending", ())
            self.evaluators.pending.extend(
                each for each in snapshots if self._checkpoints.snapshot_path(each).is_file()
            )
