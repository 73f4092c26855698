"""`lightrl report`: tables and figures from run folders, as one page and as files."""

import base64
import csv
import html
import io
import math
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from lightrl.aliases import Plain, Results
from lightrl.console.choosing import make_console
from lightrl.experiments.results import Group, comparable, differing, read_groups
from lightrl.experiments.statistics import FEWEST_SEEDS, interquartile_mean, probability_of_improvement, verdicts
from lightrl.runtime import text
from lightrl.storage.files import replacing, writing

_MOST_PAIRS = 28  # beyond eight settings, only the best is compared with each
_OUR_FILES = re.compile(r"comparisons\.csv|(evaluation|training|scores|trial-accuracy)(-\d+)?\.(png|svg)")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; }
div { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #d8dde2; }
.note { background: #fff6dd; padding: .5rem .8rem; overflow-wrap: anywhere; }
figure { margin: 1.5rem 0; } img { max-width: 100%; } figcaption, small { color: #555d66; }
"""


class _Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]


def report(
    *folders: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, console: bool = True
) -> Results:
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
    keys = differing([group.settings for group in groups])
    rows = [row | {key: group.settings.get(key) for key in keys} for row, group in zip(scores, groups, strict=True)]
    contents, figures = _render_figures(groups)
    contents["scores.csv"] = _as_csv(rows)
    if comparisons:
        contents["comparisons.csv"] = _as_csv(comparisons)
    files = page.with_suffix("")
    _publish(page, _page(tables, notes, figures).encode(), files, contents)
    shown = make_console(console)
    for table in reversed(tables):  # the scores last, where they stay on the screen
        shown.table(table.title, table.head, table.rows)
    for line in (*notes, f"Wrote {page}, and the figures and tables in {files}."):
        shown.write(line)
    return {"page": page, "scores": scores, "comparisons": comparisons, "notes": notes}


def _publish(page: Path, html_text: bytes, folder: Path, contents: dict[str, bytes]) -> None:
    """No file of an earlier report is touched until all of this one are written. The page is renamed last."""
    with writing(page):
        folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:
        drafts.enter_context(replacing(page)).write_bytes(html_text)
        for name, content in contents.items():
            drafts.enter_context(replacing(folder / name)).write_bytes(content)
    with writing(page):
        for path in folder.iterdir():
            if _OUR_FILES.fullmatch(path.name) and path.name not in contents:
                path.unlink()


def _score_row(group: Group) -> Plain:
    estimate = map(float, interquartile_mean(group.scores)) if group.scores else [math.nan] * 3
    return {
        "setting": group.name,
        "seeds": len(group.scores),
        "unfinished": sum(not run.is_finished for run in group.runs),
        "frames": group.frames,
        "measure": group.measure,
        **dict(zip(("iqm", "low", "high"), estimate, strict=True)),
    }


def _compare(groups: Sequence[Group]) -> list[Plain]:
    rows, sets = [], comparable(groups)
    all_pairs = sum(math.comb(sum(len(group.scores) >= FEWEST_SEEDS for group in rivals), 2) for rivals in sets)
    for rivals in sets:
        rivals.sort(key=lambda group: -float(interquartile_mean(group.scores).value))
        scores, places = [group.scores for group in rivals], range(len(rivals))
        is_few = math.comb(len(rivals), 2) <= _MOST_PAIRS
        pairs = list(combinations(places, 2)) if is_few else [(0, place) for place in places[1:]]
        for (ours, theirs), verdict in zip(pairs, verdicts(scores, pairs, all_pairs=all_pairs), strict=True):
            chance, low, high = map(float, probability_of_improvement(scores[ours], scores[theirs]))
            names = {"setting": rivals[ours].name, "against": rivals[theirs].name}
            rows.append(names | {"probability": chance, "low": low, "high": high, "verdict": verdict})
    return rows


def _cautions(groups: Sequence[Group]) -> list[str]:
    notes = []
    if few := [group.name for group in groups if len(group.scores) < FEWEST_SEEDS]:
        notes.append(f"Too few seeds to conclude, for {'; '.join(few)}. Run at least {FEWEST_SEEDS}, and better 10.")
    if unfinished := sum(not run.is_finished for group in groups for run in group.runs):
        notes.append(f"Unfinished runs: {unfinished}. They are in the curves, but in no final score or comparison.")
    if early := [group.name for group in groups if group.scores and not group.is_finished]:
        notes.append(f"No run has finished for {'; '.join(early)}. The table has the scores so far.")
    if names := differing([rivals[0].conditions for rivals in comparable(groups)]):
        notes.append(f"Settings are compared only at one budget and evaluation. These differ in: {', '.join(names)}.")
    return notes


def _tables(groups: Sequence[Group], scores: list[Plain], comparisons: list[Plain]) -> list[_Table]:
    def span(row: Plain) -> str:
        return "-" if math.isnan(row["low"]) else f"{text.figure(row['low'])} to {text.figure(row['high'])}"

    def scored(row: Plain) -> list[str]:
        seeds = f"{row['seeds']} ({row['unfinished']} unfinished)" if row["unfinished"] else str(row["seeds"])
        value = text.figure(row["iqm"]) if row["seeds"] else "-"
        return [row["setting"], seeds, text.count(row["frames"]), row["measure"], value, span(row)]

    compared = [[r["setting"], r["against"], f"{r['probability']:.2f}", span(r), r["verdict"]] for r in comparisons]
    keys = differing([group.settings for group in groups])
    if len(keys) <= len(groups):
        head, rows = ["setting", *keys], [[g.name, *(g.settings.get(key, "-") for key in keys)] for g in groups]
    else:
        head = ["name", *(g.name for g in groups)]
        rows = [[key, *(g.settings.get(key, "-") for g in groups)] for key in keys]
    score_head = ["setting", "seeds", "frames", "measure", "IQM", "95 % interval"]
    comparison_head = ["setting", "against", "chance", "95 % interval", "verdict"]
    tables = [
        _Table("Final scores", score_head, list(map(scored, scores))),
        _Table("Chance that a run beats another", comparison_head, compared),
        _Table("Settings that differ", head, rows if keys else []),
    ]
    return [table for table in tables if table.rows]


def _as_csv(rows: list[Plain]) -> bytes:
    table = io.StringIO(newline="")
    csv.writer(table).writerows([map(_cell, rows[0]), *(map(_cell, row.values()) for row in rows)])
    return table.getvalue().encode("utf-8-sig")


def _cell(value: str | float | None) -> str | float:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return "" if value is None or math.isnan(value) else value
    value = text.printable(value)
    is_number = value.removeprefix("-").replace(".", "", 1).isdigit()
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) and not is_number else value


def _render_figures(groups: Sequence[Group]) -> tuple[dict[str, bytes], list[tuple[str, bytes]]]:
    """The files' contents by their names, and each figure's caption and SVG."""
    import matplotlib

    from lightrl.experiments.figures import draw_all

    contents, figures = {}, []
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, caption, figure in draw_all(groups):
            for kind in ("png", "svg"):
                picture = io.BytesIO()
                figure.savefig(picture, format=kind)
                contents[f"{name}.{kind}"] = picture.getvalue()
            figures.append((caption, contents[f"{name}.svg"]))
    return contents, figures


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
        "<small>IQM is the mean of the middle half of the seeds, with Yuen's interval. A verdict needs both Welch's "
        "test, corrected for the number of pairs, and the rank-sum test.</small>"
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>lightrl report</title><style>{_STYLE}</style></head>\n<body><h1>lightrl report</h1>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )
