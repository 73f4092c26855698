"""Tables of scores, with a row for each run. Those that the manual quotes are kept in scores/."""

import csv
from pathlib import Path


def read_scores(path: Path) -> list[dict]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def add_score(path: Path, row: dict) -> None:
    write_scores(path, [*read_scores(path), row])


def write_scores(path: Path, rows: list[dict]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _short(value) for key, value in row.items()} for row in rows)


def _short(value: object) -> object:
    return f"{value:.4g}" if isinstance(value, float) else value
