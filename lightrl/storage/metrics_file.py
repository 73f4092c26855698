"""A run's metrics. The record is a journal that only grows; metrics.csv shows it, and is the user's to edit."""

import csv
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from lightrl.aliases import Plain
from lightrl.errors import RunError, UsageError
from lightrl.storage import files, layout

Row = dict[str, float]
_CLOCK_COLUMNS = ("frames", "seconds", "updates", "episodes", "frames_per_second")
# A new column or a late result means writing the table again. These ration the bytes spent on that.
_FIRST_ALLOWANCE, _ALLOWANCE_PER_BYTE = 2**20, 4


def read_metrics(folder: Path) -> list[Row]:
    """Runs of format 1 have only the table."""
    if (folder / layout.JOURNAL).is_file():
        return _merged(JournalReader(folder).new_entries())
    return read_rows(folder / layout.METRICS)


def read_rows(path: Path) -> list[Row]:
    """A table as lightrl writes it, without the empty cells or a last line that a crash cut short."""
    if not path.is_file():
        return []
    try:
        text = path.read_bytes().decode("utf-8-sig")
        head, *lines = [
            line for line in csv.reader(io.StringIO(text, newline=""), skipinitialspace=True) if any(line)
        ] or [[]]
        if lines and len(lines[-1]) < len(head) and not text.endswith("\n"):
            lines.pop()
        return sorted(_parse(head, lines), key=lambda row: row["frames"])
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{path} is not as lightrl wrote it: {error}.") from error


def _parse(head: list[str], lines: list[list[str]]) -> Iterable[Row]:
    if lines and "frames" not in head:
        raise ValueError(f"its first line, which starts {head[0][:30]!r}, has no column frames between commas")
    if lines and (strange := [name for name in head if name not in _CLOCK_COLUMNS and "/" not in name]):
        raise ValueError(f"lightrl has no column {strange[0]!r}")
    for number, line in enumerate(lines, 1):
        if len(line) > len(head):
            raise ValueError(f"row {number} has {len(line)} cells for {len(head)} columns")
        row: Row = {}
        for name, cell in zip(head, line, strict=False):
            try:
                row |= {name: int(cell) if cell.isdigit() else float(cell)} if cell else {}
            except ValueError:
                raise ValueError(f"row {number} has {cell!r} for {name}, which is not a plain number") from None
        if "frames" not in row:
            raise ValueError(f"row {number} has no frames")
        yield row


def has_been_edited(folder: Path, rows: list[Row]) -> bool:
    """Whether the table holds anything that these rows do not."""
    by_frames = {row["frames"]: row for row in rows}
    try:
        shown = read_rows(folder / layout.METRICS)
    except UsageError:
        return True
    cells = ((value, by_frames.get(row["frames"], {}).get(name)) for row in shown for name, value in row.items())
    return any(value != recorded and not (value != value and recorded != recorded) for value, recorded in cells)  # NaN


def _merged(entries: Iterable[Row]) -> list[Row]:
    """An entry for the frames of an earlier one adds results that came late."""
    rows: dict[float, Row] = {}
    for entry in entries:
        rows.setdefault(entry["frames"], {}).update(entry)
    return sorted(rows.values(), key=lambda row: row["frames"])


class JournalReader:
    """Follows a journal as it grows."""

    def __init__(self, folder: Path) -> None:
        self._path, self._offset, self._inode = folder / layout.JOURNAL, 0, 0
        self.restarted = False  # whether the latest entries are all of them, as after the run was resumed

    def new_entries(self) -> list[Row]:
        entries = []
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            self.restarted = status.st_ino != self._inode or status.st_size < self._offset
            self._inode, self._offset = status.st_ino, 0 if self.restarted else self._offset
            file.seek(self._offset)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._offset += len(line)
                with suppress(ValueError):  # what a power cut left
                    entries.append(json.loads(line))
        return entries


class MetricsFile:
    """Writes the journal and the table. A table that somebody has changed is set aside, never overwritten."""

    def __init__(self, folder: Path, up_to_frames: int, say: Callable[[str], None]) -> None:
        """Rows past `up_to_frames` are from work that the checkpoint being resumed does not hold, and are dropped."""
        self._folder, self._table, self._say = folder, folder / layout.METRICS, say
        try:
            rows = read_metrics(folder)
        except UsageError as error:
            say(f"{error} Its rows cannot be carried on.")
            rows = []
        self.earlier_rows = [row for row in rows if row["frames"] <= up_to_frames]
        self._left_as = None if has_been_edited(folder, rows) else self._status()
        self._columns: dict[str, None] = {"frames": None}
        self._allowance, self._behind = _FIRST_ALLOWANCE, False
        self._start_journal(self.earlier_rows)
        self._rewrite(self.earlier_rows)

    def append(self, row: Row) -> None:
        self._record(row)
        if self._status() != self._left_as:
            return self._rewrite(self._rows())
        try:
            with self._table.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns, extrasaction="ignore").writerow(row)
            self._left_as = self._status()
        except OSError:  # as while a spreadsheet on Windows has it open
            self._behind = True
        self._catch_up(self._behind or any(name not in self._columns for name in row))

    def amend(self, frames: int, cells: Row) -> None:
        """Adds results that came late to the row of these frames."""
        self._record({"frames": frames} | cells)
        self._catch_up(True)

    def sync(self) -> None:
        """Call before a checkpoint, which must not outlive the rows before it."""
        with files.writing(self._table):
            os.fsync(self._journal.fileno())

    def close(self) -> None:
        if not self._journal.closed:
            if self._behind or self._status() != self._left_as:
                self._rewrite(self._rows())
            self._journal.close()

    def _record(self, entry: Row) -> None:
        with files.writing(self._table):
            if not (self._folder / layout.JOURNAL).exists():  # deleted, but we still have it open
                rows, lost = self._rows(), self._journal
                self._start_journal(rows)
                lost.close()
            self._allowance += _ALLOWANCE_PER_BYTE * self._journal.write(_line(entry))

    def _start_journal(self, rows: list[Row]) -> None:
        with files.replacing(self._folder / layout.JOURNAL) as draft:
            draft.write_bytes(b"".join(map(_line, rows)))
        self._journal = (self._folder / layout.JOURNAL).open("a+b", buffering=0)

    def _rows(self) -> list[Row]:
        self._journal.seek(0)
        return _merged(map(json.loads, self._journal.read().split(b"\n")[:-1]))

    def _catch_up(self, behind: bool) -> None:
        self._behind = behind
        if behind and (cost := self._journal.tell() + (self._left_as or (0,))[0]) <= self._allowance:
            self._allowance -= cost
            self._rewrite(self._rows())

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns |= dict.fromkeys(name for row in rows for name in row)
        try:
            if self._status() not in (None, self._left_as):
                names = (self._table.with_stem(f"metrics-edited-{number}") for number in itertools.count(1))
                kept = self._table.rename(next(name for name in names if not name.exists()))
                self._say(f"{layout.METRICS} had been edited. It is kept as {kept.name}, and written anew.")
            with files.replacing(self._table) as draft, draft.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, self._columns)
                writer.writeheader()
                writer.writerows(rows)
        except (OSError, RunError):  # the journal has the rows
            self._behind = True
        else:
            self._left_as, self._behind = self._status(), False

    def _status(self) -> tuple[int, int] | None:
        try:
            status = self._table.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


def _line(entry: Plain) -> bytes:
    return json.dumps(entry, default=float).encode() + b"\n"
