"""`lightrl sweep --trials`: many trials, a race of the best on more seeds, and a fair test of the winner."""

import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from lightrl.aliases import Results, Settings
from lightrl.config import checks, serialization
from lightrl.engine.signatures import type_in
from lightrl.errors import RunError, UsageError
from lightrl.experiments import ranges as searchable
from lightrl.experiments.best_recipe import write_recipe
from lightrl.experiments.board import Board, Entry
from lightrl.experiments.formats import as_csv
from lightrl.experiments.results import EVALUATION_SETTINGS
from lightrl.experiments.statistics import difference_of_means, verdicts
from lightrl.experiments.sweeps import MOST_RUNS, AnyRecipe, make_entry, refuse_own_settings, with_stored_defaults
from lightrl.experiments.trials import JOURNAL, Study
from lightrl.recipe import Recipe
from lightrl.runtime.text import figure
from lightrl.storage import files, layout
from lightrl.storage.folder import locked

GIVEN = "given"
_RACE_SEEDS, _FIRST_TEST_SEED = (range(1000, 1002), range(1002, 1006)), 2000  # after the recipe's
_MOST_RACERS = 6
_MOST_DOUBT = 0.1  # or an equal setting would replace the given one every other time
_SAME_IN_EVERY_TRIAL = (
    *EVALUATION_SETTINGS,
    *("engine.frames", "engine.eval_env", "engine.eval_every", "algorithm.self_play"),
)


def search(
    recipe: AnyRecipe,
    *,
    out: str | os.PathLike[str],
    ranges: Mapping[str, str | Iterable[object]] | None = None,
    default_ranges: bool = False,
    trials: int = 20,
    seeds: int = 10,
    prune: bool = True,
    parallel: int | None = None,
    backend: str = "local",
    ray_address: str | None = None,
    console: bool = True,
) -> list[Results]:
    """Maximises the final evaluation, and writes best.py, search.json and trials.csv. A second call goes on.

    Every trial has the same budget and evaluation, so neither can be searched, nor changed on going on.

    Args:
        ranges: for each setting, "1..8", "1e-4..1e-2:log" or a list of choices. A range gives whole numbers if the
            setting takes only those. None takes the method's default ranges.
        default_ranges: search the default ones too, beside any `ranges`.
        trials: in all, each on a seed of its own.
        seeds: on how many new ones the winner is tested beside the given recipe. With 0 it ends after the trials.
        prune: once five trials have finished, stop any whose best evaluation is below their median, from halfway on.
        recipe, out, parallel, backend, ray_address, console: as in `sweep`.

    Returns:
        What `sweep` does, for the trials. The finished ones come first, from the best to the worst. Their scores are
        partly luck, and those to report are in search.json.
    """
    checks.installed("A search", "search", "optuna")
    import optuna

    base, folder = with_stored_defaults(recipe, Path(out)), Path(out).expanduser()
    spaces = _spaces(base, ranges, default_ranges)
    trials, seeds = checks.whole("trials", trials, high=MOST_RUNS), checks.whole("seeds", seeds, 0, high=1000)
    board = Board(trials + _later_runs(trials, seeds), parallel, backend, ray_address, console)
    with ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with files.writing(folder / JOURNAL):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            study = Study(base, folder, spaces, trials, prune, board)
        board.stage = "trials: "
        board.run(study.next_entry, study.watch)
        finished = sorted((each for each in board.entries if each.status == "finished"), key=_merit, reverse=True)
        outcomes = [each.outcome() for each in (*finished, *(e for e in board.entries if e.status != "finished"))]
        with files.replacing(folder / "trials.csv") as draft:
            names = ("setting", "seed", "status", "score")
            draft.write_bytes(as_csv([{name: each[name] for name in names} | each["changes"] for each in outcomes]))
        if seeds and finished:
            _conclude(_Contest(base, folder, board), finished, trials, seeds)
        else:
            board.print_runs()
    return outcomes


def _spaces(
    base: Recipe, ranges: Mapping[str, str | Iterable[object]] | None, with_defaults: bool
) -> dict[str, searchable.Range]:
    given = dict(ranges or {})
    for key, ladder in searchable.default_ranges(base).items() if with_defaults or ranges is None else ():
        if not any(f"{key}.".startswith(f"{own}.") for own in given):
            given[key] = ladder
    refuse_own_settings(given)
    for key in given:
        if ".".join(key.split(".")[:2]) in _SAME_IN_EVERY_TRIAL:
            raise UsageError(f"Trials that differ in {key} cannot be ranked. Fix it, or try its values in a grid.")
        if key.startswith("env.") and base.engine.eval_env is None:
            raise UsageError(f"Trials that differ in {key} would be scored on different tasks. Give one eval_env.")
    if not given or base.engine.eval_every is None:
        raise UsageError("A search needs at least one range, and a recipe that evaluates. Set eval_every.")
    spaces = {key: searchable.Range(key, each, type_in(base, key)) for key, each in given.items()}
    for key, space in spaces.items():
        for value in space.extremes:
            base.override({key: value})
    return spaces


def _field_sizes(trials: int) -> tuple[int, ...]:
    """In each round of the race, the given recipe included. A lone challenger goes straight to the test."""
    racers = min(math.ceil(trials / 3), _MOST_RACERS)
    return (racers + 1, max(racers // 2, 2)) if racers > 1 else ()


def _later_runs(trials: int, seeds: int) -> int:
    raced = sum(size * len(some) for size, some in zip(_field_sizes(trials), _RACE_SEEDS, strict=False))
    return raced + 2 * seeds if seeds else 0


def _merit(entry: Entry) -> tuple[float, float]:
    """Of runs that end alike, as at a task's highest score, the one that learned sooner is the better."""
    return entry.scores[-1][1], statistics.fmean(score for _, score in entry.scores)


class _Contest:
    """Runs settings side by side on the same seeds."""

    def __init__(self, base: Recipe, folder: Path, board: Board) -> None:
        self.base, self.folder, self.board = base, folder, board

    def play(
        self, stage: str, field: Mapping[str, Settings], seeds: Sequence[int]
    ) -> dict[str, list[tuple[float, float]]]:
        """The `_merit` of each run. One that diverges has the lowest score that any run has had."""
        base, out, self.board.stage = self.base, self.folder / stage, f"{stage}: "
        entries = {
            name: [make_entry(base, out, name, changes, base.engine.seed + seed, can_extend=False) for seed in seeds]
            for name, changes in field.items()
        }
        self.board.run_entries(runs := [entry for some in entries.values() for entry in some])
        if failed := [entry for entry in runs if entry.status == "failed" and not entry.has_diverged]:
            raise RunError(f"A run failed: {failed[0].error} See {failed[0].log}. The same command tries it again.")
        worst = min(score for entry in self.board.entries for _, score in entry.scores)
        return {name: [(worst, worst) if e.has_diverged else _merit(e) for e in some] for name, some in entries.items()}

    def race(self, ranked: Mapping[str, Settings], sizes: Sequence[int]) -> str:
        """The given recipe comes first in `ranked`, and so wins a tie."""
        names, merits = list(ranked), dict[str, list[tuple[float, float]]]()
        for size, seeds in zip(sizes, _RACE_SEEDS, strict=False):
            for name, some in self.play("race", {name: ranked[name] for name in names[:size]}, seeds).items():
                merits.setdefault(name, []).extend(some)
            names = sorted(names[:size], key=lambda name: [-sum(part) for part in zip(*merits[name], strict=True)])
        return names[0 if sizes else 1]


def _conclude(contest: _Contest, finished: list[Entry], trials: int, seeds: int) -> None:
    base, folder, board = contest.base, contest.folder, contest.board
    distinct = {repr(entry.changes): entry.name for entry in reversed(finished)}  # Optuna may propose one twice
    ranked: dict[str, Settings] = {GIVEN: {}}
    ranked |= {entry.name: entry.changes for entry in finished if entry.name in distinct.values()}
    name = contest.race(ranked, _field_sizes(trials))
    field, tested = {name: ranked[name], GIVEN: {}}, range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + seeds)
    board.runs = len(board.entries) + len(field) * seeds
    scores = {each: [score for score, _ in some] for each, some in contest.play("confirm", field, tested).items()}
    gain, doubt = difference_of_means(scores[name], scores[GIVEN])
    verdict = "the given recipe won the race" if name == GIVEN else verdicts([scores[name], scores[GIVEN]], [(0, 1)])[0]
    best = name if doubt < _MOST_DOUBT else GIVEN

    confirming = [base.engine.seed + seed for seed in tested]
    threads = {"engine.threads": 1} if base.engine.threads == "auto" else {}  # as every run here had
    found = f"a mean score of {figure(statistics.fmean(scores[best]))} over {seeds} new seeds"
    headline = (
        f"{'The given recipe, kept by' if best == GIVEN else 'The winner of'} a search of {trials} trials: {found}."
    )
    write_recipe(base.override(ranked[best] | threads | {"engine.seed": confirming[0]}), folder / "best.py", headline)
    record = {"format_version": layout.FORMAT_VERSION, "winner": scores[name], "given": scores[GIVEN]}
    record |= {
        "seeds": confirming,
        "verdict": verdict,
        "difference": dict(zip(gain._fields, map(float, gain), strict=True)),
    }
    record |= {"winner_name": name, "winner_changes": serialization.encode(ranked[name]), "best": best}
    files.write_json(folder / "search.json", record)

    rows = [[each, figure(statistics.fmean(some)), ", ".join(map(figure, some))] for each, some in scores.items()]
    board.console.table(f"On {seeds} seeds that the search had not used", ["setting", "mean", "scores"], rows)
    if name != GIVEN:
        interval = f" (95 % interval: {figure(float(gain.low))} to {figure(float(gain.high))})" if seeds > 1 else ""
        board.console.write(f"The winner less the given recipe is {figure(float(gain.value))}{interval}: {verdict}.")
    changes = " ".join(f"{key}={value}" for key, value in ranked[best].items())
    held = (
        "No trial clearly beat the given recipe, so that is what"
        if best == GIVEN
        else f"{best}, with {changes}, is what"
    )
    board.console.write(f"{held} {folder / 'best.py'} holds.")
