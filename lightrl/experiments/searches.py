"""`lightrl sweep --search`: Optuna proposes settings, and stops the runs that fall behind."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightrl.config import checks
from lightrl.errors import UsageError, option
from lightrl.experiments.board import Board, Entry
from lightrl.experiments.sweeps import MOST_RUNS, make_entry, refuse_own_settings
from lightrl.recipe import Recipe
from lightrl.storage.folder import locked


def search(
    recipe: Recipe | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    ranges: Mapping[str, str | Sequence[Any]],
    trials: int = 20,
    prune: bool = True,
    parallel: int | None = None,
    backend: str = "local",
    ray_address: str | None = None,
    console: bool = True,
) -> list[dict[str, Any]]:
    """Maximises the final evaluation, with one run on the recipe's seed for each trial. A second call goes on.

    Args:
        ranges: for each setting, "1..8" for whole numbers, "0.0..0.1" for any, "1e-4..1e-2:log", or a list of choices.
        trials: in all.
        prune: once five trials have finished, stop any whose best evaluation is below their median, from its third on.
        recipe, out, parallel, backend, ray_address, console: as in `sweep`.

    Returns:
        What `sweep` does, with the best finished trial first.
    """
    try:
        import optuna
    except ImportError as error:
        raise UsageError(
            "A search needs Optuna, as in lightrl's search extra. Install it with: pip install optuna"
        ) from error
    base = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    board = Board(parallel, backend, ray_address, console)
    refuse_own_settings(ranges)
    if not ranges or base.engine.eval_every is None:
        raise UsageError("A search needs at least one range, and a recipe that evaluates. Set eval_every.")
    trials, folder = checks.whole("trials", trials, high=MOST_RUNS), Path(out).expanduser()
    spaces = {key: _Range(optuna, key, given) for key, given in ranges.items()}
    for key, space in spaces.items():
        for value in space.extremes:
            base.override({key: value})
    folder.mkdir(parents=True, exist_ok=True)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with locked(folder):
            study = _Study(optuna, base, folder, spaces, trials, prune, board)
            board.run(study.next_entry, study.watch)
    finally:
        optuna.logging.set_verbosity(verbosity)
    outcomes = [entry.outcome() for entry in board.entries]
    outcomes.sort(key=lambda each: (each["status"] != "finished", -(each["score"] or 0)))
    if outcomes[0]["status"] == "finished":
        settings = " ".join(f"{key}={value}" for key, value in outcomes[0]["changes"].items())
        board.console.write(f"Best: {outcomes[0]['setting']}, with {settings}. Confirm it on new seeds with a sweep.")
    return outcomes


class _Range:
    """Optuna stores only simple values, so it picks among choices by their text."""

    def __init__(self, optuna: Any, key: str, given: Any) -> None:
        kinds = optuna.distributions
        if not isinstance(given, str):
            self.choices = {repr(each): each for each in checks.several(given)}
            if not self.choices:
                raise UsageError(f"{key} needs at least one choice.")
            self.distribution = kinds.CategoricalDistribution(list(self.choices))
            self.extremes = list(self.choices.values())
            return
        try:
            low, high, log = re.fullmatch(r"(.+?)\.\.(.+?)(:log)?", given.strip()).groups()  # type: ignore[union-attr]
            is_whole = (low + high).replace("-", "").isdigit()
            number, kind = (int, kinds.IntDistribution) if is_whole else (float, kinds.FloatDistribution)
            self.choices, self.extremes = {}, [number(low), number(high)]
            self.distribution = kind(*self.extremes, log=bool(log))
        except (AttributeError, ValueError) as error:
            raise UsageError(
                f"Cannot read the range {key}={given}. Write it as 1..8, 0.0..0.1 or 1e-4..1e-2:log."
            ) from error

    def value(self, parameter: Any) -> Any:
        return self.choices.get(parameter, parameter)


class _Study:
    """A trial that was cut off is closed as failed, and queued again with the same settings and the same folder."""

    def __init__(
        self, optuna: Any, base: Recipe, folder: Path, spaces: dict[str, _Range], trials: int, prune: bool, board: Board
    ) -> None:
        self.base, self.folder, self.spaces, self.trials, self.board = base, folder, spaces, trials, board
        self.states, journal = optuna.trial.TrialState, optuna.storages.journal
        (folder / "optuna.journal.lock").unlink(missing_ok=True)  # left by a kill; the folder's own lock is ours
        file = str(folder / "optuna.journal")
        backend = journal.JournalFileBackend(
            file, journal.JournalFileOpenLock(file)
        )  # Windows refuses the default's symlink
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
        if any(
            trial.distributions != self._distributions
            for trial in earlier
            if "name" in trial.user_attrs and trial.params
        ):
            raise UsageError(f"{folder} holds a search over other ranges. Choose another {option('out')}.")
        self._take_up(earlier)

    def _take_up(self, earlier: list[Any]) -> None:
        for trial in earlier:
            if trial.state == self.states.RUNNING:
                self.study.tell(trial.number, state=self.states.FAIL)
        latest = {trial.user_attrs["name"]: trial for trial in earlier if "name" in trial.user_attrs}
        for name, trial in latest.items():
            if trial.state in (self.states.COMPLETE, self.states.PRUNED):
                entry = self._entry(name, trial.params)
                entry.status = "finished" if trial.state == self.states.COMPLETE else "pruned"
            elif trial.state != self.states.WAITING:
                self.study.enqueue_trial(trial.params, {"name": name})

    def _entry(self, name: str, parameters: dict[str, Any]) -> Entry:
        changes = {key: self.spaces[key].value(parameter) for key, parameter in parameters.items()}
        try:
            entry = make_entry(self.base, self.folder, name, changes, self.base.engine.seed)
        except UsageError as error:  # settings that are each allowed, but not together
            if (self.folder / name).exists():
                raise
            entry = make_entry(self.base, self.folder, name, {}, self.base.engine.seed)
            entry.changes, entry.status, entry.error = changes, "failed", str(error)
        self.board.entries.append(entry)
        return entry

    def next_entry(self) -> Entry | None:
        while len(self.board.entries) < self.trials:
            trial = self.study.ask(self._distributions)
            name = trial.user_attrs.get("name", f"trial-{len(self.board.entries):03d}")
            trial.set_user_attr("name", name)
            if (entry := self._entry(name, trial.params)).error is None:
                self._trials[entry] = trial
                return entry
            self.study.tell(trial, state=self.states.FAIL)
            self.board.console.write(f"{name} failed: {entry.error}")
        return None

    def watch(self, entry: Entry) -> None:
        if (trial := self._trials.get(entry)) is None:
            return
        for step in range(self._reported.get(entry, 0), len(entry.scores)):
            trial.report(entry.scores[step][1], step)
        self._reported[entry] = len(entry.scores)
        if entry.status == "running" and not trial.should_prune():
            return
        if entry.status == "running":
            self.board.prune(entry)
        elif entry.status == "finished" and not entry.scores:
            entry.status, entry.error = "failed", "It has no finite evaluation."
        state = {"finished": self.states.COMPLETE, "pruned": self.states.PRUNED}.get(entry.status, self.states.FAIL)
        self.study.tell(self._trials.pop(entry), entry.scores[-1][1] if entry.status == "finished" else None, state)
