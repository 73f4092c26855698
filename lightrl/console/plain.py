"""What a run prints: plain lines when piped, and in `live` a live display for terminals."""

import shutil
import sys
import textwrap
import time
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from lightrl.aliases import Results
from lightrl.collect.source import Setup
from lightrl.config import serialization
from lightrl.runtime import text
from lightrl.runtime.clock import Clock
from lightrl.runtime.streams import forgiving_output

Lines = Sequence[tuple[str, str]]
LINE_SECONDS = 10.0
_PIPED_WIDTH = 100


class Console:
    """Plain text with no escape codes: a progress line every tenth of the budget, or every ten seconds."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._early_notes: list[str] | None = []  # until the run has been introduced
        self._marks: deque[tuple[float, int]] = deque(maxlen=40)

    def begin(
        self, algorithm: Any, setup: Setup, source: tuple[str, str], learners: Any, folder: Path, notices: list[str]
    ) -> None:
        clock = setup.clock
        chosen = [each for each in algorithm._given.items() if not serialization.is_default(algorithm, each[0])]
        given = ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in chosen)
        weights = sum(parameter.numel() for parameter in algorithm.parameters() if parameter.requires_grad)
        mixed = "" if setup.precision == "32-true" else f", {setup.precision}"
        resuming = f", resuming at {clock.frames:,}" if clock.frames else ""
        lines = [
            ("spaces", algorithm.problem.describe_spaces()),
            ("settings", given or "defaults"),
            ("learner", f"{weights:,} parameters on {', '.join(map(str, learners))}{mixed}"),
            source,
            ("budget", f"{clock.budget:,} frames{resuming}, seed {setup.seed}"),
            ("folder", str(folder)),
        ]
        self.block(f"{type(algorithm).__name__} on {setup.env}", lines)
        early, self._early_notes = self._early_notes or [], None
        for notice in (*early, *notices):
            self.note(clock.frames, notice)

    def note(self, frames: int, message: str) -> None:
        if self._early_notes is None:
            self.event(frames, "note", message)
        else:
            self._early_notes.append(message)

    def start_progress(self, clock: Clock, earlier_rows: Sequence[Mapping[str, float]]) -> None:
        self.clock = clock
        self._marks.append((time.monotonic(), clock.frames))

    def row(self, row: Mapping[str, float]) -> None:
        self.latest |= {name: value for name, value in row.items() if is_shown(name)}
        printed_at, printed_frames = self._marks[-1]
        is_next_tenth = self.clock.crossed(max(self.clock.budget // 10, 1), printed_frames)
        if is_next_tenth or time.monotonic() - printed_at > LINE_SECONDS:
            values = "  ".join(f"{label(name)} {text.figure(value)}" for name, value in self.latest.items())
            self.event(self.clock.frames, f"{self.clock.progress:.0%}", f"{self.pace()}  {values}")

    def tick(self) -> None:
        """Called after every batch."""

    def pace(self) -> str:
        """Speed and time left, over the last forty calls."""
        self._marks.append((time.monotonic(), self.clock.frames))
        (then, frames_then), (now, frames) = self._marks[0], self._marks[-1]
        rate = (frames - frames_then) / max(now - then, 1e-9)
        left = text.duration(max(self.clock.budget - frames, 0) / rate) if rate else "?"
        return f"{text.count(rate)} frames/s  {left} left"

    def evaluation(self, frames: int, results: Results, *, is_best: bool) -> None:
        cut = f", {results['cut_episodes']} cut at eval_max_steps" if "cut_episodes" in results else ""
        cut += f", {results['stalled_games']} stalled" if results.get("stalled_games") else ""
        if "wins" in results and "losses" in results:
            score = ", ".join(f"{name} {results[name]:.1%}" for name in ("wins", "draws", "losses") if name in results)
        elif "return_mean" in results:
            score = f"return {text.figure(results['return_mean'])} (sd {text.figure(results['return_std'])})"
        else:
            score = "  ".join(map(" ".join, text.describe_results(results)))
        self.event(frames, "evaluation", f"{score}{cut}, new best" if is_best else f"{score}{cut}")

    def finish(self, summary: Results, *, needs_trust: bool) -> None:
        folder, seconds = text.quoted(summary["folder"]), summary["seconds"]
        work = f"{summary['frames']:,} frames, {summary['updates']:,} updates"
        work += f", {summary['episodes']:,} episodes" if summary["episodes"] else ""
        lines = [
            ("trained", work),
            ("time", f"{text.duration(seconds)}, {text.count(summary['frames'] / seconds)} frames/s in all"),
            ("spent on", ", ".join(f"{name} {share:.0%}" for name, share in summary["share_of_seconds"].items())),
        ]
        if summary["evaluation_frames"] == summary["frames"]:
            lines += text.describe_results(summary["evaluation"])
        elif summary["train_return"] is not None:
            lines.append(("return", f"{text.figure(summary['train_return'])} in the latest training episodes"))
        if summary["best_return"] is not None:
            lines.append(("best", f"{text.figure(summary['best_return'])} at {summary['best_frames']:,} frames"))
        self.block(summary["status"].capitalize(), lines)
        self.findings(summary["findings"])
        if summary["status"] == "interrupted":
            self.command(f"lightrl fit --resume {folder}")
        else:
            episodes = " --episodes 100" if summary["episodes"] else ""
            trust = " --trust" if needs_trust else ""
            self.command(f"lightrl eval {folder}{episodes}{trust}")

    def findings(self, findings: Sequence[Mapping[str, str]]) -> None:
        for each in findings:
            self.block(f"Finding: {each['sign']}", [("evidence", each["evidence"]), ("remedy", each["remedy"])])

    def block(self, title: str, lines: Lines) -> None:
        width = max(len(name) for name, _ in lines)
        for line in (title, *(f"  {name:<{width}}  {value}" for name, value in lines)):
            self.write(line)

    def table(self, title: str, head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
        room = shutil.get_terminal_size((_PIPED_WIDTH, 0)).columns - 2 * len(widths)
        while sum(widths) > room and max(widths) > 12:
            widths[widths.index(max(widths))] -= 1
        self.write(title)
        for cells in (head, *rows):
            wrapped = (textwrap.wrap(cell, width or 1) for cell, width in zip(cells, widths, strict=True))
            for parts in zip_longest(*wrapped, fillvalue=""):
                self.write("  " + "  ".join(map(str.ljust, parts, widths)).rstrip())

    def event(self, frames: int, kind: str, message: str) -> None:
        self.write(f"{text.count(frames):>6}  {kind:<10}  {message}")

    def command(self, command: str) -> None:
        self.write(f"Next: {command}")

    def write(self, line: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        with forgiving_output():
            print(text.printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def close(self) -> None:
        """Takes down anything live. The closing summary comes after."""


class Silent(Console):
    def write(self, line: str) -> None:
        pass


def is_shown(column: str) -> bool:
    group, _, name = column.partition("/")
    if group == "train":
        return name in ("return_mean", "length_mean", "success") or name.startswith("return/")
    if group == "eval":
        return name in ("return_mean", "elbo", "cost", "loss")
    if group == "env":
        return "success" in name
    return "/" in column and group != "share_of_seconds"


def label(column: str) -> str:
    return column.removeprefix("stats/").removeprefix("train/").removeprefix("schedule/").removesuffix("_mean")
