"""`lightrl sweep --search`: Optuna proposes settings, and stops the runs that fall behind."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightrl.aliases import Results, Settings
from lightrl.config import checks
from lightrl.config.setting_types import SettingType, parse_number
from lightrl.engine.signatures import type_in
from lightrl.errors import UsageError, option
from lightrl.experiments.board import Board, Entry
from lightrl.experiments.results import EVALUATION_SETTINGS
from lightrl.experiments.sweeps import MOST_RUNS, listed, make_entry, refuse_own_settings, with_stored_defaults
from lightrl.recipe import Recipe
from lightrl.storage import layout
from lightrl.storage.files import writing
from lightrl.storage.folder import locked

_JOURNAL = "optuna.journal"
_LARGEST = 2**62  # Optuna draws whole numbers in 64 bits
_SAME_IN_EVERY_TRIAL = (
    *EVALUATION_SETTINGS,
    *("engine.frames", "engine.eval_env", "engine.eval_every", "algorithm.self_play"),
)


def search(
    recipe: Recipe | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    ranges: Mapping[str, str | Iterable[object]],
    trials: int = 20,
    prune: bool = True,
    parallel: int | None = None,
    backend: str = "local",
    ray_address: str | None = None,
    console: bool = True,
) -> list[Results]:
    """Maximises the final evaluation, with one run on the recipe's seed for each trial. A second call goes on.

    Every trial has the same budget and evaluation, so neither can be searched, nor changed on going on.

    Args:
        ranges: for each setting, "1..8", "1e-4..1e-2:log" or a list of choices. A range gives whole numbers if the
            setting takes only those.
        trials: in all.
        prune: once five trials have finished, stop any whose best evaluation is below their median, from its third on.
        recipe, out, parallel, backend, ray_address, console: as in `sweep`.

    Returns:
        What `sweep` does, with the finished trials first, from the best to the worst.
    """
    checks.installed("A search", "search", "optuna")
    import optuna

    base = with_stored_defaults(recipe if isinstance(recipe, Recipe) else Recipe.load(recipe), Path(out))
    refuse_own_settings(ranges)
    _refuse_unlike_trials(base, ranges)
    if not ranges or base.engine.eval_every is None:
        raise UsageError("A search needs at least one range, and a recipe that evaluates. Set eval_every.")
    trials, folder = checks.whole("trials", trials, high=MOST_RUNS), Path(out).expanduser()
    board = Board(trials, parallel, backend, ray_address, console)
    spaces = {key: _Range(key, given, type_in(base, key)) for key, given in ranges.items()}
    for key, space in spaces.items():
        for value in space.extremes:
            base.override({key: value})
    with ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with writing(folder / _JOURNAL):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            study = _Study(base, folder, spaces, trials, prune, board)
        board.run(study.next_entry, study.watch)
    outcomes = [entry.outcome() for entry in board.entries]
    outcomes.sort(key=lambda each: -each["score"] if each["status"] == "finished" else math.inf)
    if outcomes[0]["status"] == "finished":
        settings = " ".join(f"{key}={value}" for key, value in outcomes[0]["changes"].items())
        board.console.write(f"Best: {outcomes[0]['setting']}, with {settings}. Confirm it on new seeds with a sweep.")
    return outcomes


def _refuse_unlike_trials(base: Recipe, keys: Iterable[str]) -> None:
    for key in keys:
        if ".".join(key.split(".")[:2]) in _SAME_IN_EVERY_TRIAL:
            raise UsageError(f"Trials that differ in {key} cannot be ranked. Fix it, or try its values in a grid.")
        if key.startswith("env.") and base.engine.eval_env is None:
            raise UsageError(f"Trials that differ in {key} would be scored on different tasks. Give one eval_env.")


class _Range:
    """Optuna stores only simple values, so it picks among choices by their text."""

    def __init__(self, key: str, given: str | Iterable[object], takes: SettingType) -> None:
        from optuna import distributions as kinds

        if isinstance(given, str):
            low, high, log = _read_range(key, given, takes)
            kind = kinds.IntDistribution if isinstance(low, int) else kinds.FloatDistribution
            self.choices, self.extremes, self.distribution = {}, [low, high], kind(low, high, log=log)
            return
        self.choices = {repr(each): each for each in listed(key, given)}
        if not self.choices:
            raise UsageError(f"{key} needs at least one choice.")
        self.distribution = kinds.CategoricalDistribution(list(self.choices))
        self.extremes = list(self.choices.values())


def _read_range(key: str, given: str, takes: SettingType) -> tuple[float, float, bool]:
    """Its ends in the setting's type, or as written where that is not known, and whether it is logarithmic."""
    match = re.fullmatch(r"(.*?[^.])\.\.([^.].*?)(:log)?", given.strip())
    low, high = (parse_number(end.strip()) for end in match.group(1, 2)) if match else (None, None)
    if not match or low is None or high is None or not -_LARGEST < low <= high < _LARGEST:
        raise UsageError(f"Cannot read the range {key}={given}. Write it as 1..8, 0..0.1 or 1e-4..1e-2:log.")
    if not (takes.whole or takes.real):
        raise UsageError(f"{key} is not a number, so it has no range. List its choices instead.")
    if match[3] and low <= 0:
        raise UsageError(f"The range {key}={given} is logarithmic, so it must start above 0.")
    if not takes.real and (low, high) != (int(low), int(high)):
        raise UsageError(f"{key} takes whole numbers, so the range {given} needs whole ends.")
    looks_whole = takes.whole and isinstance(low, int) and isinstance(high, int)
    if looks_whole and takes.real and high == low + 1:
        raise UsageError(f"The range {key}={given} is ambiguous. Write {low}.0..{high}.0, or the choices {low},{high}.")
    number = int if looks_whole or not takes.real else float
    return number(low), number(high), bool(match[3])


class _Study:
    """A trial that was cut off is closed as failed, and queued again with the same settings and the same folder."""

    def __init__(
        self, base: Recipe, folder: Path, spaces: dict[str, _Range], trials: int, prune: bool, board: Board
    ) -> None:
        import optuna

        self.base, self.folder, self.spaces, self.trials, self.board = base, folder, spaces, trials, board
        self.states, journal = optuna.trial.TrialState, optuna.storages.journal
        self.file = folder / _JOURNAL
        (folder / f"{_JOURNAL}.lock").unlink(missing_ok=True)  # left by a kill; the folder's own lock is ours
        if self.file.exists():  # a full disk may have cut its last line short
            os.truncate(self.file, self.file.read_bytes().rfind(b"\n") + 1)
        lock = journal.JournalFileOpenLock(str(self.file))  # Windows refuses the default's symlink
        backend = journal.JournalFileBackend(str(self.file), lock)
        self.study = optuna.create_study(
            study_name="search",
            storage=journal.JournalStorage(backend),
            direction="maximize",
            load_if_exists=True,
            pruner=optuna.pruners.MedianPruner(5, n_warmup_steps=2) if prune else optuna.pruners.NopPruner(),
        )
        earlier = self.study.trials
        self.study.sampler = optuna.samplers.TPESampler(seed=(base.engine.seed + len(earlier)) % 2**32)
        self._distributions = {key: space.distribution for key, space in spaces.items()}
        self._trials: dict[Entry, Any] = {}
        self._reported: dict[Entry, int] = {}
        ours = [trial for trial in earlier if "name" in trial.user_attrs and trial.params]
        if any(trial.distributions != self._distributions for trial in ours):
            raise UsageError(f"{folder} holds a search over other ranges. Choose another {option('out')}.")
        self._take_up(earlier)

    def _take_up(self, earlier: list[Any]) -> None:
        latest = {trial.user_attrs["name"]: trial for trial in earlier if "name" in trial.user_attrs}
        entries = {name: self._entry(name, trial.params) for name, trial in latest.items()}  # which may refuse
        for trial in earlier:
            if trial.state == self.states.RUNNING:
                self.study.tell(trial.number, state=self.states.FAIL)
        for name, trial in latest.items():
            entry = entries[name]
            if trial.state == self.states.COMPLETE and not entry.scores:
                raise UsageError(
                    f"{entry.folder} has no scores: the search had another seed, or its run has been deleted. "
                    f"Choose another {option('out')}."
                )
            if trial.state in (self.states.COMPLETE, self.states.PRUNED):
                entry.status = "finished" if trial.state == self.states.COMPLETE else "pruned"
                self.board.entries.append(entry)
            elif trial.state != self.states.WAITING:
                self.study.enqueue_trial(trial.params, {"name": name})

    def _entry(self, name: str, parameters: Settings) -> Entry:
        changes = {key: self.spaces[key].choices.get(each, each) for key, each in parameters.items()}
        seed = self.base.engine.seed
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
                trial.set_user_attr("name", name)
                entry = self._entry(name, trial.params)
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
        if entry.status == "running" and not trial.should_prune():
            return
        if entry.status == "running":
            self.board.prune(entry)
        elif entry.status == "finished" and (not entry.scores or entry.scores[-1][0] < entry.frames):
            entry.status, entry.error = "failed", "It has no finite evaluation at its end."
        state = {"finished": self.states.COMPLETE, "pruned": self.states.PRUNED}.get(entry.status, self.states.FAIL)
        self.study.tell(self._trials.pop(entry), entry.scores[-1][1] if entry.status == "finished" else None, state)
