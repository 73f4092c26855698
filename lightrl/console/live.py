"""The console for terminals: events scroll above a progress bar and a table of metrics with their trends."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import rich.console
from rich import box
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from lightrl.console.plain import Console, Lines, is_shown, label
from lightrl.runtime import text
from lightrl.runtime.clock import Clock

REDRAW_SECONDS = 0.25
_WIDEST = 120
_MOST_KEPT = 4096
_STATUS_STYLES = {"running": "cyan", "finished": "green", "failed": "red", "waiting": "dim", "pruned": "dim"}
_STYLES = {"evaluation": "cyan", "checkpoint": "dim", "note": "yellow", "finding": "red"}


class LiveConsole(Console):
    def __init__(self, terminal: rich.console.Console) -> None:
        super().__init__()
        self.terminal = terminal
        self.history: dict[str, list[float]] = defaultdict(list)
        self._live = Live(Spinner("line", "starting"), console=terminal, auto_refresh=False)
        self._drawn_at: float | None = None

    def begin(self, *plan: Any) -> None:
        super().begin(*plan)
        self._live.start(refresh=True)

    def start_progress(self, clock: Clock, earlier_rows: Sequence[Mapping[str, float]]) -> None:
        super().start_progress(clock, earlier_rows)
        for row in earlier_rows:
            self.row(row)
        self._draw()

    def row(self, row: Mapping[str, float]) -> None:
        for name in filter(is_shown, row):
            values = self.history[name]
            values.append(row[name])
            if len(values) > _MOST_KEPT:  # far more than a trend can show
                values[:] = values[-1::-2][::-1]

    def tick(self) -> None:
        if self._drawn_at is not None and time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._draw()

    def block(self, title: str, lines: Lines) -> None:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        grid.add_column(overflow="fold")
        for name, value in lines:
            grid.add_row(_safe(name), _safe(value))
        panel = Panel(grid, title=_safe(title, "bold"), title_align="left", border_style="blue", width=self._width)
        self.terminal.print(panel)

    def table(self, title: str, head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        self.terminal.print(self.make_table(title, head, rows))

    def make_table(self, title: str, head: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
        table = Table(title=_safe(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        for name in head:
            table.add_column(_safe(name), overflow="fold")
        for cells in rows:
            table.add_row(*(_safe(cell, _STATUS_STYLES.get(cell, "")) for cell in cells))
        return table

    def write(self, line: str) -> None:
        self.terminal.print(_safe(line))

    def event(self, frames: int, kind: str, message: str) -> None:
        line = _safe(message, "dim" if kind == "checkpoint" else "")
        line.highlight_words(["new best"], "bold green")
        grid = Table.grid(padding=(0, 2))
        grid.add_column(width=6, justify="right")
        grid.add_column(width=10, style=_STYLES[kind])
        grid.add_column(overflow="fold")
        grid.add_row(text.count(frames), kind, line)
        self.terminal.print(grid)

    def command(self, command: str) -> None:
        self.terminal.print(Text.assemble("Next: ", _safe(command, "bold")), soft_wrap=True)  # unbroken, for copying

    def close(self) -> None:
        if self._drawn_at is None:
            self._live.update("")
        else:
            self._draw()
        self._live.stop()

    @property
    def _width(self) -> int:
        return min(self.terminal.width, _WIDEST)

    def _draw(self) -> None:
        clock = self.clock
        status = f"{clock.progress:4.0%}  {text.count(clock.frames)}/{text.count(clock.budget)} frames  {self.pace()}"
        progress = Table.grid(padding=(0, 1))
        progress.add_row(ProgressBar(clock.budget, clock.frames, width=max(self._width - 56, 10)), status)
        self._live.update(rich.console.Group("", progress, self._table()), refresh=True)
        self._drawn_at = time.monotonic()

    def _table(self) -> Table:
        """Returns first, then losses, then the rest; in two halves side by side if the terminal is wide enough."""
        order = ("train/return", "eval/", "train/", "loss/", "")
        names = list(dict.fromkeys(name for start in order for name in self.history if name.startswith(start)))
        halves = 2 if self._width >= 100 else 1
        name_width = min(max((len(label(name)) for name in names), default=0), 24)
        trend_width = max(self._width // halves - name_width - 18, 4)
        levels = "_.-=#" if self.terminal.options.ascii_only else "▁▂▃▄▅▆▇█"
        table = Table.grid(padding=(0, 2))
        for _ in range(halves):
            table.add_column(width=name_width, no_wrap=True)
            table.add_column(width=10, justify="right", style="bold")
            table.add_column(width=trend_width, style="cyan", no_wrap=True)
        cells = []
        for name in names:
            values = self.history[name]
            cells.append((_safe(label(name)), text.figure(values[-1]), text.trend(values, trend_width, levels)))
        height = -(-len(cells) // halves)
        for top in range(height):
            table.add_row(*(cell for entry in cells[top::height] for cell in entry))
        return table


def _safe(words: str, style: str = "") -> Text:
    return Text(text.printable(words), style)
