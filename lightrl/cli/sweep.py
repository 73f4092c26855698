"""Train a recipe on several seeds and settings at once, or search for settings."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lightrl.aliases import Settings
from lightrl.cli import fit
from lightrl.cli.parsing import add_list_argument, parse_count, parse_list, parse_seeds, reading, split_assignments
from lightrl.config.setting_types import SettingType
from lightrl.errors import RunError, UsageError
from lightrl.runtime import text


def add_arguments(parser: ArgumentParser) -> None:
    fit.add_recipe_arguments(parser)
    parser.add_argument("--seeds", metavar="N", help="how many, from 0 (default: 5), or which: 3-5 or 0,7,42")
    add_list_argument(parser, "--grid", "NAME=A,B", "values to combine, as in algorithm.lr=1e-3,3e-4")
    add_list_argument(parser, "--search", "NAME=RANGE", "for Optuna: 1..8, 0..0.1, 1e-4..1e-2:log or lstm,gru")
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
    flag = "--search" if arguments.search else "--grid"
    given, changes = split_assignments(arguments.search or arguments.grid, flag), fit.Changes(arguments)
    changes.refuse_again(given, flag)
    if "engine.out" in changes.given_by or ("engine.seed" in changes.given_by and not arguments.search):
        raise UsageError("A sweep sets engine.seed and engine.out itself. Use --seeds and --out.")
    seeds = 5 if arguments.seeds is None else parse_seeds(arguments.seeds)
    recipe = changes.applied_to(fit.described_recipe(arguments))
    name = recipe._origin.name or arguments.algo.lower()
    out = arguments.out or Path("runs", f"{name}-{'search' if arguments.search else 'sweep'}")
    where: Settings = {"out": out, "parallel": arguments.parallel, "ray_address": arguments.ray or None}
    where["backend"] = "local" if arguments.ray is None else "ray"

    from lightrl import experiments
    from lightrl.console.choosing import make_console
    from lightrl.engine.signatures import type_in

    values = {key: _values(key, typed, type_in(recipe, key), flag) for key, typed in given.items()}
    if arguments.search:
        trials = 20 if arguments.trials is None else arguments.trials
        runs = experiments.search(recipe, ranges=values, trials=trials, prune=not arguments.no_prune, **where)
    else:
        runs = experiments.sweep(recipe, seeds=seeds, grid=values, **where)
    make_console(True).command(f"lightrl report {text.quoted(out)}")
    if failed := sum(each["status"] == "failed" for each in runs):
        raise RunError(f"{failed} of {len(runs)} runs failed. The same command tries them again.")


def _values(key: str, typed: str, takes: SettingType, flag: str) -> str | list[object]:
    """A list of values, or the text of a search's range."""
    is_range = re.match(r"\s*[-+.]?\d[^/]*\.\.", typed)
    if is_range and flag == "--search":
        return typed
    with reading(key, typed):
        if is_range:
            raise UsageError("A grid needs its values, as in 1,2,3. A range is for --search.")
        values = parse_list(typed, takes)
        if len(set(map(repr, values))) < len(values):
            raise UsageError("It has a value twice. Commas part the values here, so decimals need a point.")
    return values
