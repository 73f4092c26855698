"""A sweep's runs: starting them as there is room, following their metrics, and showing them in one table."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rich.live import Live
from rich.table import Table

from lightrl.aliases import Results, Settings
from lightrl.config import checks
from lightrl.console.choosing import make_console
from lightrl.console.live import LiveConsole
from lightrl.errors import UsageError
from lightrl.experiments.launching import LocalRuns, RayRuns, cores_for
from lightrl.experiments.results import Curve, evaluations
from lightrl.recipe import Recipe
from lightrl.runtime import text
from lightrl.runtime.signals import StopSignals
from lightrl.storage import layout
from lightrl.storage.files import writing
from lightrl.storage.metrics_file import JournalReader, read_rows

_HEAD = ["setting", "seed", "status", "frames", "training", "evaluation"]
_URGENCY = ["running", "failed", "waiting"]
_LEAST_RUN_BYTES = 50 * 10**6


@dataclass(eq=False)
class Entry:
    """`status` goes from waiting through running to finished or failed, or in a search to pruned or diverged."""

    name: str
    recipe: Recipe
    changes: Settings
    status: str = "waiting"
    error: str | None = None
    frames: int = 0
    training: float | None = None
    scores: Curve = field(default_factory=list)
    _journal: JournalReader | None = None

    @property
    def folder(self) -> Path:
        assert self.recipe.engine.out is not None
        return Path(self.recipe.engine.out)

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def progress(self) -> float:
        budget = self.recipe.engine.frames or self.recipe.algorithm.default_frames
        return min(self.frames / budget, 1) if self.status in ("waiting", "running") else 1

    @property
    def has_diverged(self) -> bool:
        if self.status == "finished":
            return not self.scores or self.scores[-1][0] < self.frames  # its last evaluation is not finite
        return self.status == "failed" and "NaN or infinite" in (self.error or "")

    def begin_log(self) -> None:
        """A folder that cannot be written stops the sweep here, once, rather than each of its runs."""
        with writing(self.log):
            self.log.parent.mkdir(parents=True, exist_ok=True)
            with self.log.open("a", encoding="utf-8") as file:
                print(f"{self.name}, seed {self.recipe.engine.seed}, started {time.ctime()}", file=file)

    def refresh(self) -> None:
        """Reads only what is new."""
        self._journal = self._journal or JournalReader(self.folder)
        rows = self._journal.new_entries()
        if not self.frames and not (self.folder / layout.JOURNAL).exists():  # as in format 1
            with suppress(UsageError):
                rows = read_rows(self.folder / layout.METRICS)
        if self._journal.restarted:
            self.frames, self.scores, self.training = 0, [], None
        self.frames = int(max([self.frames, *(row["frames"] for row in rows)]))
        if scores := evaluations(rows):
            self.scores = sorted(dict([*self.scores, *scores]).items())
        for row in rows:
            self.training = row.get("train/return_mean", self.training)

    def cells(self) -> list[str]:
        scores = [self.training, self.scores[-1][1] if self.scores else None]
        shown = ["-" if score is None else text.figure(score) for score in scores]
        return [self.name, str(self.recipe.engine.seed), self.status, text.count(self.frames), *shown]

    def outcome(self) -> Results:
        score = self.scores[-1][1] if self.scores else self.training
        about = {"setting": self.name, "changes": self.changes, "seed": self.recipe.engine.seed, "folder": self.folder}
        return about | {"status": self.status, "score": score, "error": self.error}


class Board:
    """Attributes:
    runs: how many there will be in all, by which it tells the time left.
    stage: what the present ones are for.
    """

    def __init__(self, runs: int, parallel: int | None, backend: str, ray_address: str | None, console: bool) -> None:
        self.parallel = None if parallel is None else checks.whole("parallel", parallel)
        self.backend, self.ray_address = checks.one_of("backend", backend, ("local", "ray")), ray_address
        checks.can_use_backend(backend, ray_address)
        if self.backend == "local" and self.parallel is not None:
            at_once = min(self.parallel, runs)
            checks.fits_in_memory(f"{at_once:,} runs at a time", at_once * _LEAST_RUN_BYTES, "Lower parallel.")
        self.console = make_console(console)
        self.entries: list[Entry] = []
        self.runs, self.stage = runs, ""
        self._started, self._progress_at_start = time.monotonic(), dict[Entry, float]()

    def run_entries(self, entries: list[Entry]) -> None:
        self.entries += entries
        waiting = (entry for entry in entries if entry.status == "waiting")
        self.run(lambda: next(waiting, None), lambda entry: None)

    def print_runs(self) -> None:
        self.console.table("Runs", _HEAD, [entry.cells() for entry in self.entries])

    def _pace(self) -> str:
        ended = sum(entry.status not in ("waiting", "running") for entry in self.entries)
        gained = sum(entry.progress - before for entry, before in self._progress_at_start.items())
        left = max(self.runs - sum(entry.progress for entry in self.entries), 0)
        seconds = f", {text.duration((time.monotonic() - self._started) * left / gained)} left" if gained > 0 else ""
        return f"{self.stage}{ended} of {self.runs} runs ended{seconds}"

    def run(self, next_entry: Callable[[], Entry | None], watch: Callable[[Entry], None]) -> None:
        """Until `next_entry` has no more. `watch` is called with each running entry in turn, and once as it ends."""
        signals, running, last = StopSignals(), [], None
        with ExitStack() as stack:
            runs = LocalRuns() if self.backend == "local" else RayRuns(self.ray_address)
            stack.enter_context(signals)
            self._runs = stack.enter_context(closing(runs))
            redraw = stack.enter_context(self._showing())
            while not signals.received:
                while (last is None or self._has_room(len(running), last)) and (entry := next_entry()) is not None:
                    entry.begin_log()
                    self._progress_at_start[entry] = entry.progress
                    entry.status, last = "running", entry
                    running.append(entry)
                    runs.start(id(entry), entry.recipe, entry.log)
                if not running:
                    break
                redraw()
                ended = runs.ended(1.0)
                for entry in list(running):
                    entry.refresh()
                    if id(entry) in ended and not signals.received:
                        running.remove(entry)
                        self._settle(entry, ended[id(entry)])
                    watch(entry)
        if signals.received:
            self.console.write("Stopped. The same command goes on from here.")
        signals.pass_on()

    def _has_room(self, running: int, like: Entry) -> bool:
        if self.parallel is not None or not running:
            return running < (self.parallel or 1)
        return cores_for(like.recipe) <= self._runs.free_cores()

    def prune(self, entry: Entry) -> None:
        entry.status = "pruned"
        self._runs.stop(id(entry))

    def _settle(self, entry: Entry, error: str | None) -> None:
        if entry.status != "pruned":
            entry.status, entry.error = "failed" if error else "finished", error
        cause = f": {entry.error} See {entry.log}" if entry.error else f" ({self._pace()})"
        self.console.write(f"{entry.name}, seed {entry.recipe.engine.seed}, {entry.status}{cause}")

    @contextmanager
    def _showing(self) -> Iterator[Callable[[], None]]:
        """A live table on a terminal, and otherwise a line every half minute."""
        console, printed_at = self.console, time.monotonic()

        def print_a_line() -> None:
            nonlocal printed_at
            if time.monotonic() - printed_at > 30:
                printed_at = time.monotonic()
                console.write(self._pace())

        if not isinstance(console, LiveConsole):
            yield print_a_line
            return
        with Live(console=console.terminal, auto_refresh=False, transient=True) as live:
            yield lambda: live.update(self._fitted(console), refresh=True)

    def _fitted(self, console: LiveConsole) -> Table:
        """If they do not all fit on the screen, the running ones come first."""
        shown, room = self.entries, max(console.terminal.height - 6, 1)
        if len(shown) > room:
            shown = sorted(shown, key=lambda each: [*_URGENCY, each.status].index(each.status))[:room]
        return console.make_table(self._pace(), _HEAD, [each.cells() for each in shown])
