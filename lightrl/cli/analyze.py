"""Draw the usual figure for an agent on the Harlow task, a bandit or the two-step task."""

from argparse import ArgumentParser, Namespace

from lightrl.cli import evaluate
from lightrl.runtime import text


def add_arguments(parser: ArgumentParser) -> None:
    evaluate.add_play_arguments(parser, episodes=1000)
    parser.add_argument("--out", metavar="FILE", help="a .png, .pdf or .svg (default: analysis.png in the run folder)")


def run(arguments: Namespace) -> None:
    stored, algorithm, env = evaluate.open_run(arguments)

    from lightrl.console.choosing import make_console
    from lightrl.experiments import analyze

    out = arguments.out or (stored.folder or stored.path.parent) / "analysis.png"
    results = analyze(algorithm, env, arguments.episodes, out, greedy=not arguments.sample, seed=arguments.seed)
    trials = range(1, len(results.get("accuracy", ())) + 1)
    lines = [("trial", "  ".join(f"{trial:>6}" for trial in trials))] if trials else []
    for name, values in results.items():
        if not name.startswith("component"):
            shown = [values] if isinstance(values, float) else values[-1:] if name.endswith("regret") else values
            lines.append((name.replace("_", " "), "  ".join(f"{text.figure(float(each)):>6}" for each in shown)))
    make_console(True).block(f"Wrote {out}", lines)
