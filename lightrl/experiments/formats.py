"""Tables as CSV, LaTeX and HTML, in each of which a user's text stays text."""

import base64
import csv
import html
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightrl.aliases import Plain
from lightrl.runtime import text

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; }
div { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #d8dde2; }
.note { background: #fff6dd; padding: .5rem .8rem; overflow-wrap: anywhere; }
figure { margin: 1.5rem 0; } img { max-width: 100%; } figcaption, small { color: #555d66; }
"""
_WORDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_LATEX = str.maketrans({c: f"\\{c}" for c in "&%$#_{}"} | {c: f"\\text{word}{{}}" for c, word in _WORDS.items()})


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]


def as_csv(rows: Sequence[Plain]) -> bytes:
    table, head = io.StringIO(newline=""), list(dict.fromkeys(name for row in rows for name in row))
    csv.writer(table).writerows([map(_cell, head), *([_cell(row.get(name)) for name in head] for row in rows)])
    return table.getvalue().encode("utf-8-sig")


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, int | float | None):
        return "" if value is None or math.isnan(value) else value
    value = str(value) if str(value).isprintable() else text.printable(str(value))
    is_number = value.removeprefix("-").replace(".", "", 1).isdigit()
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) and not is_number else value


def latex_text(words: str) -> str:
    """The braces keep a first [ or * from the line break before it."""
    escaped = text.printable(words).translate(_LATEX)
    return f"{{{escaped}}}" if escaped.lstrip().startswith(("[", "*")) else escaped


def latex_score(value: float, margin: float = math.nan, *, is_best: bool = False) -> str:
    def number(each: float) -> str:
        return re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", text.figure(each).replace(",", "{,}"))

    if 0 < margin < math.inf:  # two digits of the margin, and no finer a value
        decimals = 1 - math.floor(math.log10(margin))
        value, margin = round(value, decimals) + 0, round(margin, decimals)  # adding 0 turns -0 into 0
    shown = f"\\mathbf{{{number(value)}}}" if is_best else number(value)
    return f"${shown}$" if math.isnan(margin) else f"${shown} \\pm {number(margin)}$"


def as_latex(comment: str, head: Sequence[str], *blocks: Sequence[Sequence[str]]) -> bytes:
    """A tabular that needs no package. Its cells are LaTeX already."""
    lines = [f"% {comment}", f"\\begin{{tabular}}{{l{'r' * (len(head) - 1)}}}", "\\hline"]
    for block in filter(None, ([head], *blocks)):
        lines += [*(" & ".join(cells) + " \\\\" for cells in block), "\\hline"]
    return "\n".join([*lines, "\\end{tabular}", ""]).encode()


def as_html(tables: list[Table], notes: list[str], figures: list[tuple[str, bytes]], footer: str) -> bytes:
    """`figures` are captions and SVG."""

    def safe(words: str) -> str:
        return html.escape(text.printable(words))

    def row(cells: Iterable[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{safe(cell)}</{tag}>' for cell in cells)}</tr>"

    parts = [f'<p class="note">{safe(note)}</p>' for note in notes]
    for table in tables:
        body = row(table.head, "th") + "".join(row(cells, "td") for cells in table.rows)
        parts.append(f"<h2>{safe(table.title)}</h2><div><table>{body}</table></div>")
    for caption, svg in figures:
        picture = f'<img alt="{safe(caption)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
        parts.append(f"<figure>{picture}<figcaption>{safe(caption)}</figcaption></figure>")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>lightrl report</title><style>{_STYLE}</style></head>\n<body><h1>lightrl report</h1>\n"
        + "\n".join([*parts, f"<small>{safe(footer)}</small>"])
        + "\n</body></html>\n"
    ).encode()
