"""Train a recipe on several seeds and settings at once, or search for settings."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from lightrl.cli import fit
from lightrl.cli.parsing import parse_count, parse_list, parse_seeds
from lightrl.errors import RunError, UsageError
from lightrl.runtime import text


def add_arguments(parser: ArgumentParser) -> None:
    fit.add_recipe_arguments(parser)
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    parser.add_argument(
        "--seeds", type=parse_seeds, metavar="N", help="how many, from 0 (default: 5), or a list: 3,4,5"
    )
    parser.add_argument("--grid", **several, metavar="NAME=A,B", help="values to combine, as in algorithm.lr=1e-3,3e-4")
    parser.add_argument(
        "--search", **several, metavar="NAME=RANGE", help="for Optuna: 1..8, 0.0..0.1, 1e-4..1e-2:log or lstm,gru"
    )
    parser.add_argument("--trials", type=parse_count, metavar="N", help="of a search (default: 20)")
    parser.add_argument("--no-prune", action="store_true", help="let every trial of a search finish")
    parser.add_argument("--out", metavar="DIR", help="runs go to DIR/<setting>/<seed> (default: runs/<recipe>-sweep)")
    parser.add_argument(
        "--parallel", type=parse_count, metavar="N", help="runs at a time (default: as the cores allow)"
    )
    parser.add_argument("--ray", nargs="?", const="", metavar="ADDRESS", help="run on this cluster, or a private Ray")


def run(arguments: Namespace) -> None:
    if arguments.recipe is None and arguments.algo is None:
        raise UsageError("One of --recipe and --algo is required. See `lightrl sweep --help`.")
    if arguments.search and (arguments.grid or arguments.seeds is not None):
        raise UsageError("A search runs each trial once. Leave out --grid and --seeds.")
    if not arguments.search and (arguments.trials is not None or arguments.no_prune):
        raise UsageError("--trials and --no-prune need --search.")
    given = {
        key.strip(): value for key, _, value in (each.partition("=") for each in arguments.search or arguments.grid)
    }
    recipe = fit.described_recipe(arguments).override(fit.changes_in(arguments))
    name = recipe._origin.name or arguments.algo.lower()
    out = arguments.out or Path("runs", f"{name}-{'search' if arguments.search else 'sweep'}")
    where: dict[str, Any] = {"out": out, "parallel": arguments.parallel, "ray_address": arguments.ray or None}
    where["backend"] = "local" if arguments.ray is None else "ray"

    from lightrl import experiments
    from lightrl.console.choosing import make_console

    if arguments.search:
        ranges = {key: value if ".." in value else parse_list(value) for key, value in given.items()}
        trials = 20 if arguments.trials is None else arguments.trials
        runs = experiments.search(recipe, ranges=ranges, trials=trials, prune=not arguments.no_prune, **where)
    else:
        grid = {key: parse_list(value) for key, value in given.items()}
        runs = experiments.sweep(recipe, seeds=5 if arguments.seeds is None else arguments.seeds, grid=grid, **where)
    make_console(True).command(f"lightrl report {text.quoted(out)}")
    if failed := sum(each["status"] == "failed" for each in runs):
        raise RunError(f"{failed} of {len(runs)} runs failed. The same command tries them again.")
