"""`lightrl report`: tables and figures from run folders, as one page and as files."""

import io
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any

from lightrl.aliases import Plain, Results
from lightrl.console.choosing import make_console
from lightrl.experiments import tables
from lightrl.experiments.aggregates import MOST_PAIRS, Aggregate, baselines_of, read_references, tasks_of
from lightrl.experiments.baselines import SUFFIX, Baseline, read_baselines
from lightrl.experiments.formats import as_csv, as_html
from lightrl.experiments.labels import label_methods, task_label
from lightrl.experiments.results import Group, comparable, differing, read_groups
from lightrl.experiments.statistics import FEWEST_SEEDS, interquartile_mean, probability_of_improvement, verdicts
from lightrl.experiments.trials import JOURNAL
from lightrl.storage.files import replacing, writing

_LISTING = ".written"  # the names of a report's files, so that the next one can remove them and no others
_UNLISTED = re.compile(r"comparisons\.csv|(evaluation|training|scores|trial-accuracy)(-\d+)?\.(png|svg)")  # of 0.2.0
_FOOTER = (
    "IQM is the mean of the middle half of the seeds, with Yuen's interval, or over tasks a stratified bootstrap's. A "
    "verdict needs both Welch's test, corrected for the number of pairs, and the rank-sum test."
)


def report(
    *folders: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    references: str | os.PathLike[str] | None = None,
    console: bool = True,
) -> Results:
    """Writes report.html, and the figures and tables in a folder `report` beside it.

    Args:
        folders: run folders, or folders that hold them at any depth. Runs that differ only by seed are one setting.
        out: where to write; by default the first of `folders`.
        references: a CSV file with the columns task, low and high: the scores that count as 0 and 1 over tasks. By
            default those are random play's and the best setting's.
        console: whether to print the tables.

    Returns:
        `page`, its path; `scores`, `comparisons`, `runs` and `baselines`, the rows of those CSV files; `notes`; and
        `aggregate`, which with several tasks has rows of `methods`, of their `comparisons` and of the `tasks`' scales.
    """
    paths = [Path(each).expanduser() for each in folders or ["runs"]]
    scales = None if references is None else read_references(Path(references).expanduser())
    groups, notes = read_groups(paths)
    label_methods(groups)
    baselines, unread = read_baselines(file for path in paths for file in sorted(path.rglob(f"*{SUFFIX}")))
    tasks = tasks_of(groups, baselines)
    aggregate = Aggregate(tasks, scales)
    notes += [*unread, *_misplaced(paths, groups, baselines), *aggregate.notes, *_cautions(groups)]
    found: Results = {
        "scores": list(map(_score_row, groups)),
        "comparisons": _compare(groups),
        "runs": list(_run_rows(groups, aggregate)),
        "baselines": [
            {"baseline": b.name, "task": task_label(b.scoring["task"]), "episodes": b.episodes, "score": b.score}
            for b in baselines
        ],
        "aggregate": aggregate.results,
    }

    keys = differing([group.settings for group in groups])
    settings = [{key: group.settings.get(key) for key in keys} for group in groups]
    sheets = {name: found[name] for name in ("comparisons", "runs", "baselines")}
    sheets |= {"scores": list(map(dict.__or__, found["scores"], settings)), "curves": list(_curve_rows(groups))}
    sheets |= {f"aggregate-{name}": rows for name, rows in found["aggregate"].items()}
    contents, figures = _render_figures(groups, baselines, aggregate)
    contents |= {f"{name}.csv": as_csv(rows) for name, rows in sheets.items() if rows}
    contents["table.tex"] = tables.for_a_paper(tasks, found["aggregate"])
    shown, page = tables.to_show(groups, found), (paths[0] if out is None else Path(out).expanduser()) / "report.html"
    _publish(page, as_html(shown, notes, figures, _FOOTER), page.with_suffix(""), contents)
    printer = make_console(console)
    for table in reversed(shown):  # the scores last, where they stay on the screen
        printer.table(*table)
    for line in (*notes, f"Wrote {page}, and the figures and tables in {page.with_suffix('')}."):
        printer.write(line)
    return {"page": page, **found, "notes": notes}


def _publish(page: Path, html: bytes, folder: Path, contents: dict[str, bytes]) -> None:
    """No file of an earlier report is touched until all of this one are written. The page is renamed last."""
    with writing(page):
        folder.mkdir(parents=True, exist_ok=True)
        earlier = (folder / _LISTING).read_text("utf-8").split() if (folder / _LISTING).is_file() else []
    with ExitStack() as drafts:
        drafts.enter_context(replacing(page)).write_bytes(html)
        for name, content in (contents | {_LISTING: "\n".join(contents).encode()}).items():
            drafts.enter_context(replacing(folder / name)).write_bytes(content)
    with writing(page):
        for path in folder.iterdir():
            if (path.name in earlier or _UNLISTED.fullmatch(path.name)) and path.name not in contents:
                path.unlink()


def _about(group: Group) -> Plain:
    return {"method": group.label, "task": task_label(group.scoring["task"]), "setting": group.name}


def _run_rows(groups: Sequence[Group], aggregate: Aggregate) -> Iterator[Plain]:
    scaled = {group: task for task in aggregate.tasks for group in task.groups}
    for group in groups:
        for run in group.runs:
            is_scaled = group in scaled and run in group.scored_runs and run.score is not None
            yield _about(group) | {
                "seed": run.seed,
                "frames": run.frames,
                "finished": run.is_finished,
                "measure": run.measure,
                "score": run.score,
                "normalized": float(scaled[group].normalized(run.score or 0)) if is_scaled else None,
                "findings": "; ".join(each["sign"] for each in run.findings),
                "folder": str(run.folder),
            }


def _curve_rows(groups: Sequence[Group]) -> Iterator[Plain]:
    for group, about in zip(groups, map(_about, groups), strict=True):
        for run in group.runs:
            for curve in ("evaluation", "training"):
                for frames, value in getattr(run, curve):
                    yield about | {"seed": run.seed, "curve": curve, "frames": frames, "value": value}


def _score_row(group: Group) -> Plain:
    estimate = map(float, interquartile_mean(group.scores)) if group.scores else [math.nan] * 3
    return {
        "setting": group.name,
        "seeds": len(group.scores),
        "unfinished": sum(not run.is_finished for run in group.runs),
        "frames": group.frames,
        "measure": group.measure,
        **dict(zip(("iqm", "low", "high"), estimate, strict=True)),
        "worst": min(group.scores, default=math.nan),
    }


def _compare(groups: Sequence[Group]) -> list[Plain]:
    rows, sets = [], comparable(groups)
    all_pairs = sum(math.comb(sum(len(group.scores) >= FEWEST_SEEDS for group in rivals), 2) for rivals in sets)
    for rivals in sets:
        rivals.sort(key=lambda group: -float(interquartile_mean(group.scores).value))
        scores, places = [group.scores for group in rivals], range(len(rivals))
        is_few = math.comb(len(rivals), 2) <= MOST_PAIRS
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
    sets = comparable(groups)
    names = differing([rivals[0].conditions for rivals in sets])
    if names and not (names == ["task"] and all(len(rivals) > 1 for rivals in sets)):  # methods by tasks
        notes.append(f"Settings are compared only at one budget and evaluation. These differ in: {', '.join(names)}.")
    return notes


def _misplaced(paths: Sequence[Path], groups: Sequence[Group], baselines: Sequence[Baseline]) -> Iterator[str]:
    for path in paths:
        if (path / JOURNAL).is_file():
            yield f"{path} holds a search, whose trials flatter the best. Only runs in its folder confirm are fair."
    for each in baselines:
        if not any(baselines_of(group, [each]) for group in groups):
            task = task_label(each.scoring["task"])
            yield f"The baseline {each.name} is in no figure, since no run is evaluated as it was on {task}."


def _render_figures(
    groups: Sequence[Group], baselines: Sequence[Baseline], aggregate: Aggregate
) -> tuple[dict[str, bytes], list[tuple[str, bytes]]]:
    """The files' contents by their names, and each figure's caption and SVG."""
    import matplotlib

    from lightrl.experiments.figures import draw_all

    contents, figures = {}, []
    style: Any = {"text.parse_math": False, "font.size": 9, "axes.titley": 1.0}
    style["pdf.fonttype"] = 42  # publishers refuse Type 3 fonts
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, caption, figure in draw_all(groups, baselines, aggregate):
            is_minor = name.startswith("training") and len(aggregate.tasks) > 10  # a PDF's fonts are slow to embed
            for kind in ("png", "svg") if is_minor else ("png", "svg", "pdf"):
                picture = io.BytesIO()
                figure.savefig(picture, format=kind)
                contents[f"{name}.{kind}"] = picture.getvalue()
            figures.append((caption, contents[f"{name}.svg"]))
    return contents, figures
