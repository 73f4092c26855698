"""`lightrl report`: tables and figures from run folders, as one page and as files."""

import base64
import csv
import html
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from lightrl.console.choosing import make_console
from lightrl.experiments.results import Group, differing, read_groups
from lightrl.experiments.statistics import FEWEST_SEEDS, interquartile_mean, probability_of_improvement
from lightrl.runtime import text
from lightrl.storage.files import replacing, writing

_MOST_PAIRS = 28  # beyond eight settings, only the best is compared with each
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; }
div { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #d8dde2; }
.note { background: #fff6dd; padding: .5rem .8rem; overflow-wrap: anywhere; }
figure { margin: 1.5rem 0; } img { max-width: 100%; } figcaption, small { color: #555d66; }
"""


@dataclass(frozen=True)
class _Table:
    title: str
    head: list[str]
    rows: list[list[str]]


def report(
    *folders: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, console: bool = True
) -> dict[str, Any]:
    """Writes report.html, and the figures and tables in a folder `report` beside it.

    Args:
        folders: run folders, or folders that hold them at any depth. Runs that differ only by seed are one setting.
        out: where to write; by default the first of `folders`.
        console: whether to print the tables.

    Returns:
        `page`, its path; `scores` and `comparisons`, the rows of the two CSV files; and `notes`.
    """
    paths = [Path(each).expanduser() for each in folders or ["runs"]]
    groups, notes = read_groups(paths)
    scores, comparisons, notes = list(map(_score_row, groups)), _compare(groups), notes + _cautions(groups)
    tables = _tables(groups, scores, comparisons)
    page = (paths[0] if out is None else Path(out).expanduser()) / "report.html"
    with writing(page):
        (files := page.with_suffix("")).mkdir(parents=True, exist_ok=True)
    keys = differing(groups)
    _write_csv(
        files / "scores.csv",
        [row | {k: g.settings.get(k) for k in keys} for row, g in zip(scores, groups, strict=True)],
    )
    _write_csv(files / "comparisons.csv", comparisons)
    with replacing(page) as draft:
        draft.write_text(_page(tables, notes, _save_figures(groups, files)), encoding="utf-8")
    shown = make_console(console)
    for table in reversed(tables):  # the scores last, where they stay on the screen
        shown.table(table.title, table.head, table.rows)
    for line in (*notes, f"Wrote {page}, and the figures and tables in {files}."):
        shown.write(line)
    return {"page": page, "scores": scores, "comparisons": comparisons, "notes": notes}


def _score_row(group: Group) -> dict[str, Any]:
    estimate = map(float, interquartile_mean(group.scores)) if group.scores else [math.nan] * 3
    return {
        "setting": group.name,
        "seeds": len(group.scores),
        "unfinished": sum(run.summary is None for run in group.runs),
        "frames": min(run.frames for run in group.runs),
        "measure": group.measure,
        **dict(zip(("iqm", "low", "high"), estimate, strict=True)),
    }


def _compare(groups: Sequence[Group]) -> list[dict[str, Any]]:
    rows = []
    scored = sorted(
        (each for each in groups if each.scores), key=lambda g: -interquartile_mean(g.scores, resamples=2).value
    )
    for task in dict.fromkeys(group.task for group in scored):
        rivals = [group for group in scored if group.task == task]
        pairs = list(combinations(rivals, 2))
        for ours, theirs in pairs if len(pairs) <= _MOST_PAIRS else pairs[: len(rivals) - 1]:
            chance, low, high = map(float, probability_of_improvement(ours.scores, theirs.scores))
            verdict = "better" if low > 0.5 else "worse" if high < 0.5 else "not settled"
            if min(len(ours.scores), len(theirs.scores)) < FEWEST_SEEDS:
                verdict = "too few seeds"
            rows.append(
                {
                    "setting": ours.name,
                    "against": theirs.name,
                    "probability": chance,
                    "low": low,
                    "high": high,
                    "verdict": verdict,
                }
            )
    return rows


def _cautions(groups: Sequence[Group]) -> list[str]:
    notes = []
    if few := [group.name for group in groups if len(group.scores) < FEWEST_SEEDS]:
        notes.append(f"Too few seeds to conclude, for {'; '.join(few)}. Run at least {FEWEST_SEEDS}, and better 10.")
    if unfinished := sum(run.summary is None for group in groups for run in group.runs):
        notes.append(f"Unfinished runs: {unfinished}. Each counts with its latest score, if it has one.")
    return notes


def _tables(groups: Sequence[Group], scores: list[dict[str, Any]], comparisons: list[dict[str, Any]]) -> list[_Table]:
    def span(row: dict[str, Any]) -> str:
        return "-" if math.isnan(row["low"]) else f"{text.figure(row['low'])} to {text.figure(row['high'])}"

    def scored(row: dict[str, Any]) -> list[str]:
        seeds = f"{row['seeds']}" + f" ({row['unfinished']} unfinished)" * bool(row["unfinished"])
        value = text.figure(row["iqm"]) if row["seeds"] else "-"
        return [row["setting"], seeds, text.count(row["frames"]), row["measure"], value, span(row)]

    compared = [[r["setting"], r["against"], f"{r['probability']:.2f}", span(r), r["verdict"]] for r in comparisons]
    keys = differing(groups)
    if len(keys) <= len(groups):
        head, rows = ["setting", *keys], [[g.name, *(g.settings.get(key, "-") for key in keys)] for g in groups]
    else:
        head = ["name", *(g.name for g in groups)]
        rows = [[key, *(g.settings.get(key, "-") for g in groups)] for key in keys]
    tables = [
        _Table(
            "Final scores", ["setting", "seeds", "frames", "measure", "IQM", "95 % interval"], list(map(scored, scores))
        ),
        _Table(
            "Chance that a run beats another", ["setting", "against", "chance", "95 % interval", "verdict"], compared
        ),
        _Table("Settings that differ", head, rows if keys else []),
    ]
    return [table for table in tables if table.rows]


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    if not rows:
        return path.unlink(missing_ok=True)
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([map(_cell, rows[0]), *(map(_cell, row.values()) for row in rows)])


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return "" if value is None or math.isnan(value) else value
    value = text.printable(value)
    is_number = value.removeprefix("-").replace(".", "", 1).isdigit()
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) and not is_number else value


def _save_figures(groups: Sequence[Group], folder: Path) -> list[tuple[str, bytes]]:
    """Returns each one's caption and SVG."""
    import matplotlib

    from lightrl.experiments.figures import draw_all

    saved = []
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, caption, figure in draw_all(groups):
            for kind in ("png", "svg"):
                with replacing(folder / f"{name}.{kind}") as draft:
                    figure.savefig(draft, format=kind)
            saved.append((caption, (folder / f"{name}.svg").read_bytes()))
    return saved


def _page(tables: list[_Table], notes: list[str], figures: list[tuple[str, bytes]]) -> str:
    def safe(words: str) -> str:
        return html.escape(text.printable(words))

    def row(cells: Iterable[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{safe(cell)}</{tag}>' for cell in cells)}</tr>"

    parts = [f'<p class="note">{safe(note)}</p>' for note in notes]
    for table in tables:
        body = row(table.head, "th") + "".join(row(cells, "td") for cells in table.rows)
        parts.append(f"<h2>{table.title}</h2><div><table>{body}</table></div>")
    for caption, svg in figures:
        picture = f'<img alt="{safe(caption)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
        parts.append(f"<figure>{picture}<figcaption>{safe(caption)}</figcaption></figure>")
    parts.append(
        "<small>IQM is the mean of the middle half of the seeds. Intervals are by the percentile bootstrap.</small>"
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>lightrl report</title><style>{_STYLE}</style></head>\n<body><h1>lightrl report</h1>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )
