"""The trials of a search. Optuna proposes settings, and stops the runs that fall behind."""

import os
import warnings
from pathlib import Path
from typing import Any

from lightrl.errors import UsageError, option
from lightrl.experiments.board import Board, Entry
from lightrl.experiments.ranges import Range
from lightrl.experiments.sweeps import make_entry
from lightrl.recipe import Recipe
from lightrl.storage import layout
from lightrl.storage.files import writing

JOURNAL = "optuna.journal"
_FIRST_SEED = 10_000  # after the recipe's
_WORST = -1e300


class Study:
    """A trial that was cut off is closed as failed, and queued again with the same settings and the same folder."""

    def __init__(
        self, base: Recipe, folder: Path, spaces: dict[str, Range], trials: int, prune: bool, board: Board
    ) -> None:
        import optuna

        self.base, self.folder, self.spaces, self.trials, self.board = base, folder, spaces, trials, board
        self.states, journal = optuna.trial.TrialState, optuna.storages.journal
        self.file = folder / JOURNAL
        (folder / f"{JOURNAL}.lock").unlink(missing_ok=True)  # left by a kill; the folder's own lock is ours
        if self.file.exists():  # a full disk may have cut its last line short
            os.truncate(self.file, self.file.read_bytes().rfind(b"\n") + 1)
        lock = journal.JournalFileOpenLock(str(self.file))  # Windows refuses the default's symlink
        backend = journal.JournalFileBackend(str(self.file), lock)
        self.study = optuna.create_study(
            study_name="search",
            storage=journal.JournalStorage(backend),
            direction="maximize",
            load_if_exists=True,
            pruner=optuna.pruners.MedianPruner(5) if prune else optuna.pruners.NopPruner(),
        )
        earlier = self.study.trials
        with warnings.catch_warnings(action="ignore"):  # some releases call these options experimental
            seed = (base.engine.seed + len(earlier)) % 2**32
            self.study.sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        self._distributions = {key: space.distribution for key, space in spaces.items()}
        self._trials: dict[Entry, Any] = {}
        self._reported: dict[Entry, int] = {}
        ours = [trial for trial in earlier if "name" in trial.user_attrs and trial.params]
        if any(trial.distributions != self._distributions for trial in ours):
            raise UsageError(f"{folder} holds a search over other ranges. Choose another {option('out')}.")
        self._take_up(earlier)

    def _take_up(self, earlier: list[Any]) -> None:
        latest = {trial.user_attrs["name"]: trial for trial in earlier if "name" in trial.user_attrs}
        entries = {name: self._entry(trial) for name, trial in latest.items()}  # which may refuse
        for trial in earlier:
            if trial.state == self.states.RUNNING:
                self.study.tell(trial.number, state=self.states.FAIL)
        for name, trial in latest.items():
            entry = entries[name]
            if trial.state == self.states.COMPLETE and trial.value != _WORST and not entry.scores:
                raise UsageError(
                    f"{entry.folder} has no scores: the search had another seed, or its run has been deleted. "
                    f"Choose another {option('out')}."
                )
            if trial.state in (self.states.COMPLETE, self.states.PRUNED):
                entry.status = "finished" if trial.state == self.states.COMPLETE else "pruned"
                entry.status = "diverged" if trial.value == _WORST else entry.status
                self.board.entries.append(entry)
            elif trial.state != self.states.WAITING:
                self.study.enqueue_trial(trial.params, {"seed": 0} | trial.user_attrs)

    def _entry(self, trial: Any) -> Entry:
        changes = {key: self.spaces[key].choices.get(each, each) for key, each in trial.params.items()}
        name, seed = trial.user_attrs["name"], self.base.engine.seed + trial.user_attrs.get("seed", 0)
        try:
            return make_entry(self.base, self.folder, name, changes, seed, can_extend=False)
        except UsageError as error:  # settings that are each allowed, but not together
            if (self.folder / name / str(seed) / layout.CONFIG).exists():
                raise
            entry = make_entry(self.base, self.folder, name, {}, seed)
            entry.changes, entry.status, entry.error = changes, "failed", str(error)
            return entry

    def next_entry(self) -> Entry | None:
        while len(self.board.entries) < self.trials:
            with writing(self.file):
                trial = self.study.ask(self._distributions)
                name = trial.user_attrs.get("name", f"trial-{len(self.board.entries):03d}")
                trial.set_user_attr("seed", trial.user_attrs.get("seed", _FIRST_SEED + len(self.board.entries)))
                trial.set_user_attr("name", name)
                entry = self._entry(trial)
                self.board.entries.append(entry)
                if entry.error is None:
                    self._trials[entry] = trial
                    return entry
                self.study.tell(trial, state=self.states.FAIL)
            self.board.console.write(f"{name} failed: {entry.error}")
        return None

    def watch(self, entry: Entry) -> None:
        if entry in self._trials:
            with writing(self.file):
                self._follow(entry, self._trials[entry])

    def _follow(self, entry: Entry, trial: Any) -> None:
        for step in range(self._reported.get(entry, 0), len(entry.scores)):
            trial.report(entry.scores[step][1], step)
        self._reported[entry] = len(entry.scores)
        if entry.status == "running" and not (entry.progress >= 0.5 and trial.should_prune()):
            return
        if entry.status == "running":
            self.board.prune(entry)
        del self._trials[entry]
        if entry.has_diverged:
            entry.status = "diverged"
        if entry.status in ("finished", "diverged"):
            self.study.tell(trial, entry.scores[-1][1] if entry.status == "finished" else _WORST)
        else:
            self.study.tell(trial, state=self.states.PRUNED if entry.status == "pruned" else self.states.FAIL)
