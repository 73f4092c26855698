"""Numbers and results as short text."""

import math
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any


def count(value: float) -> str:
    """1.25M for 1,250,000."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.0f}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def printable(text: str) -> str:
    """Users' names cannot move the cursor or change colours."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def quoted(path: object) -> str:
    """As it must be typed in this system's shell."""
    return subprocess.list2cmdline([str(path)]) if os.name == "nt" else shlex.quote(str(path))


def trend(values: Sequence[float], width: int, levels: str) -> str:
    """The whole history squeezed into at most `width` characters."""
    values = [value for value in values if math.isfinite(value)]
    width = min(width, len(values))
    spans = [values[len(values) * i // width : len(values) * (i + 1) // width] for i in range(width)]
    means = [sum(span) / len(span) for span in spans]
    low, high = min(means, default=0.0), max(means, default=0.0)
    return "".join(levels[round((mean - low) / ((high - low) or 1) * (len(levels) - 1))] for mean in means)


def describe_results(results: Mapping[str, Any]) -> list[tuple[str, str]]:
    """An evaluation as labelled lines. Metrics named as accuracies or successes are percentages."""
    lines = []
    if "return_mean" in results:
        episodes = f"over {results['episodes']:,} episodes of {figure(results['length_mean'])} steps"
        lines.append(("return", f"{figure(results['return_mean'])} (sd {figure(results['return_std'])}) {episodes}"))
    for name, value in results.items():
        if name not in ("episodes", "return_mean", "return_std", "length_mean", "returns"):
            is_share = name.endswith(("accuracy", "success")) or (
                "draws" in results and name.partition("/")[0] in ("wins", "draws", "losses")
            )
            show = "{:.1%}".format if is_share else figure
            shown = (
                "  ".join(f"{n}: {show(v)}" for n, v in enumerate(value, 1)) if isinstance(value, list) else show(value)
            )
            lines.append((name.replace("/", " of ") if "/" in name else name.replace("_", " "), shown))
    return lines


def size(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.2f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
