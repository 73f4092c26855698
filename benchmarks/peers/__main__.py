"""lightrl and its peers in turn on the same work. Needs the benchmarks extra. Run nothing else meanwhile.

python benchmarks/peers             # every line, three times
python benchmarks/peers dqn ppo-8   # some of them
python benchmarks/peers --beside DIR  # against another lightrl, installed there by pip's --target
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from work import LINES, Work

COLUMNS = {
    "startup_seconds": ("start-up, s", ".1f"),
    "build_seconds": ("building, s", ".1f"),
    "frames_per_second": ("frames/s", ",.0f"),
    "peak_megabytes": ("peak MB", ",.0f"),
    "return": ("final return", ",.0f"),
    "goal_seconds": ("s to the goal", ".1f"),
}
Figures = dict[str, float]


def launch(library: str, line: str, seed: int, threads: int, *frames: int) -> Figures:
    variables = {"PYTHONPATH": library} if os.path.isabs(library) else {}
    words = [Path(__file__).with_name("contender.py"), "lightrl" if variables else library, line, seed, threads]
    command = [sys.executable, *map(str, [*words, time.time(), *frames])]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{library} failed on {line}:\n{ended.stderr}")
    return json.loads(ended.stdout.splitlines()[-1])


def best_threads(library: str, line: str) -> int:
    """One or all, by a short trial of each, which also warms the file cache."""
    if (work := LINES[line]).is_race:
        return len(os.sched_getaffinity(0))  # as by default
    if work.batch_size * max(work.hidden, default=512) ** 2 < 2**22 or library in ("sbx", "rejax"):
        return 1  # the products are too small to share, or JAX chooses for itself
    frames = work.warmup_frames + max(work.frames // 10, 6 * work.num_envs * work.rollout_steps)
    counts = sorted({1, len(os.sched_getaffinity(0))})
    return max(counts, key=lambda count: launch(library, line, 0, count, frames)["frames_per_second"])


def each(runs: list[Figures], name: str, form: str) -> str:
    """Returns and times to a goal depend on the seed, so they are given singly. The rest are medians."""
    values = [run.get(name) for run in runs]
    if not any(value is not None for value in values):
        return "-"
    if name in ("return", "goal_seconds"):
        return "; ".join("never" if value is None else format(value, form) for value in values)
    return format(statistics.median(values), form)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"


def lead(work: Work, ours: list[Figures], theirs: list[Figures]) -> str:
    pairs, never = list(zip(ours, theirs, strict=True)), float("inf")
    if work.is_race:
        own, other = (statistics.median(run.get("goal_seconds", never) for run in runs) for runs in (ours, theirs))
        return f"{own:.1f} s against {other:.1f}".replace("inf", "never")
    speed = spread([a["frames_per_second"] / b["frames_per_second"] for a, b in pairs])
    if "replay_megabytes" in theirs[0]:
        return f"{speed}, with {ours[0]['replay_megabytes'] / theirs[0]['replay_megabytes']:.3f} of the replay memory"
    return speed


def compare(line: str, repeats: int, threads: int | None, beside: Path | None) -> None:
    work = LINES[line] if beside is None else replace(LINES[line], peers=(str(beside.resolve()),), target=0.95)
    ours = {"lightrl": work.target, **({"eager": work.eager_target} if work.eager_target and not beside else {})}
    counts = {library: threads or best_threads(library, line) for library in (*ours, *work.peers)}
    runs: dict[str, list[Figures]] = {library: [] for library in counts}
    for seed in range(repeats):
        for library, count in counts.items():
            runs[library].append(launch(library, line, seed, count))
    for library, own in runs.items():
        ratio = "" if library in ours else "; eager ".join(lead(work, runs[each], own) for each in ours)
        target = "; eager ".join(f"{each:g} x" for each in ours.values()) if library == work.peers[0] else ""
        cells = [line, library, counts[library], *(each(own, name, form) for name, (_, form) in COLUMNS.items())]
        print("|", " | ".join(map(str, [*cells, ratio, target])), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lines", nargs="*", metavar="LINE", help=", ".join(LINES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, help="for every library, instead of trying for each one's best")
    parser.add_argument("--beside", type=Path, metavar="DIR", help="another lightrl, in place of the peers")
    args = parser.parse_args()
    if unknown := set(args.lines) - set(LINES):
        parser.error(f"There is no line {unknown.pop()!r}. Choose from: {', '.join(LINES)}.")
    headings = ["work", "library", "threads", *(label for label, _ in COLUMNS.values()), "lightrl's lead", "target"]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for name in args.lines or LINES:
        compare(name, args.repeats, args.threads, args.beside)
