"""A report's tables: those of the console and the page, and the one for a paper."""

import math
from collections.abc import Iterator, Sequence

from lightrl.aliases import Plain, Results
from lightrl.experiments.aggregates import Task
from lightrl.experiments.formats import Table, as_latex, latex_score, latex_text
from lightrl.experiments.results import Group, differing, split
from lightrl.experiments.statistics import interquartile_mean
from lightrl.runtime.text import count, figure

_INTERVAL = "95 % interval"


def to_show(groups: Sequence[Group], found: Results) -> list[Table]:
    """`found` is what `report` returns."""
    methods, pairs, scales = (found["aggregate"].get(name, []) for name in ("methods", "comparisons", "tasks"))
    tables = [
        Table(
            "Normalised scores over tasks",
            ["method", "tasks", "seeds", "IQM", _INTERVAL, "mean", "worst seed"],
            [
                [r["method"], *_figures(r, "tasks", "seeds", "iqm"), _span(r), *_figures(r, "mean", "worst")]
                for r in methods
            ],
        ),
        Table(
            "Chance that a run beats another, over tasks",
            ["method", "against", "chance", _INTERVAL],
            [[r["method"], r["against"], f"{r['probability']:.2f}", _span(r)] for r in pairs],
        ),
        Table(
            "Final scores",
            ["setting", "seeds", "frames", "measure", "IQM", _INTERVAL, "worst seed"],
            list(map(_scored, found["scores"])),
        ),
        Table(
            "Baselines",
            ["baseline", "task", "episodes", "return"],
            [[r["baseline"], r["task"], *_figures(r, "episodes", "score")] for r in found["baselines"]],
        ),
        Table(
            "Chance that a run beats another",
            ["setting", "against", "chance", _INTERVAL, "verdict"],
            [
                [r["setting"], r["against"], f"{r['probability']:.2f}", _span(r), r["verdict"]]
                for r in found["comparisons"]
            ],
        ),
        Table("Findings", ["setting", "runs", "sign", "evidence, and remedy"], list(_findings(groups))),
        Table(
            "The scale of each task",
            ["task", "0", "1", "0 is from"],
            [[r["task"], *_figures(r, "low", "high"), r["low_is"]] for r in scales],
        ),
        Table("Settings that differ", ["setting", "has"], list(_differences(groups))),
    ]
    return [table for table in tables if table.rows]


def _figures(row: Plain, *names: str) -> list[str]:
    return ["-" if math.isnan(row[name]) else figure(row[name]) for name in names]


def _span(row: Plain) -> str:
    return "-" if math.isnan(row["low"]) else " to ".join(_figures(row, "low", "high"))


def _scored(row: Plain) -> list[str]:
    seeds = f"{row['seeds']} ({row['unfinished']} unfinished)" if row["unfinished"] else str(row["seeds"])
    value, worst = _figures(row, "iqm", "worst")
    return [row["setting"], seeds, count(row["frames"]), row["measure"], value, _span(row), worst]


def _findings(groups: Sequence[Group]) -> Iterator[list[str]]:
    """The evidence is that of the first run with each sign."""
    for group in groups:
        findings = [each for run in group.runs for each in run.findings]
        for sign in dict.fromkeys(each["sign"] for each in findings):
            alike = [each for each in findings if each["sign"] == sign]
            yield [group.name, f"{len(alike)} of {len(group.runs)}", sign, "{evidence} {remedy}".format(**alike[0])]


def _differences(groups: Sequence[Group]) -> Iterator[list[str]]:
    """Two methods differ in most of their defaults, and their names say so."""
    keys = differing([group.settings for group in groups])
    code = {(group.settings.get("env.source"), group.settings.get("env.code")) for group in groups}
    if len(code) == len(dict(code)):
        keys = [key for key in keys if key != "env.code"]  # the names tell the tasks apart
    for alike in split(groups, lambda group: group.settings["algorithm"]):
        among = {"algorithm", "engine.frames", *differing([group.settings for group in alike])}
        for group in alike if keys else ():
            experiment = group.runs[0].experiment
            chosen = experiment.values.keys() - experiment.defaults
            shown = [key for key in keys if key in group.settings and (key in among or key in chosen)]
            yield [group.name, " ".join(f"{key}={group.settings[key]}" for key in shown)]


def for_a_paper(tasks: Sequence[Task], aggregate: Plain) -> bytes:
    """A row for each task and a column for each method, or the other way round if that is narrower."""
    labels = list(dict.fromkeys(group.label for task in tasks for group in task.groups))
    baselines = list(dict.fromkeys(each.name for task in tasks for each in task.baselines))
    rows = []
    for task in tasks:
        estimates = {group.label: tuple(map(float, interquartile_mean(group.scores))) for group in task.groups}
        scores = {each.name: latex_score(each.score) for each in task.baselines}
        rows.append(
            [latex_text(task.name), *_cells(estimates, labels), *(scores.get(name, "--") for name in baselines)]
        )
    overall = []
    if methods := aggregate.get("methods"):
        estimates = {row["method"]: (row["iqm"], row["low"], row["high"]) for row in methods}
        overall.append(["Normalised IQM", *_cells(estimates, labels), *["--"] * len(baselines)])
    head = ["", *map(latex_text, labels), *(latex_text(f"{name} (baseline)") for name in baselines)]
    comment = (
        "Interquartile means over seeds, with half the width of their 95 % intervals. "
        "Bold are the best method and any whose interval overlaps the best's."
    )
    if len(head) > max(len(rows) + len(overall) + 1, 5):
        first, *others = zip(head, *rows, *overall, strict=True)
        return as_latex(comment, first, others)
    return as_latex(comment, head, rows, overall)


def _cells(estimates: dict[str, tuple[float, ...]], labels: Sequence[str]) -> list[str]:
    best, lowest, _ = max(estimates.values())
    cells = {
        name: latex_score(value, high - value, is_best=len(estimates) > 1 and (value == best or high >= lowest))
        for name, (value, _, high) in estimates.items()
    }
    return [cells.get(label, "--") for label in labels]
