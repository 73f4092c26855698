"""Train methods on several tasks, seeds and settings at once, or search for settings."""

import os
import re
from argparse import ArgumentParser, Namespace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from lightrl.aliases import Settings
from lightrl.cli import fit
from lightrl.cli.parsing import add_list_argument, parse_count, parse_list, parse_seeds, reading, split_assignments
from lightrl.config.configurable import SettingError
from lightrl.config.setting_types import SettingType
from lightrl.errors import RunError, UsageError
from lightrl.runtime import text

if TYPE_CHECKING:
    from lightrl.recipe import Recipe

_DEFAULT_RANGES = "defaults"


def add_arguments(parser: ArgumentParser) -> None:
    fit.add_recipe_arguments(parser)
    parser.epilog = "--algo, --recipe and --env each take several, between commas."
    seeds = (
        "how many, from 0 (default: 5), or which: 3-5 or 0,7,42; in a search, how many test the winner (default: 10)"
    )
    parser.add_argument("--seeds", metavar="N", help=seeds)
    add_list_argument(parser, "--grid", "NAME=A,B", "values to combine, as in algorithm.lr=1e-3,3e-4")
    parser.add_argument("--list", action="store_true", help="print a line for each cell, and run none")
    parser.add_argument("--index", type=parse_count, metavar="K", help="run only that cell, counting from 0")
    parser.add_argument("--trials", type=parse_count, metavar="N", help="search, with so many trials (default: 20)")
    ranges = (
        f"search only these: 1..8, 0..0.1, 1e-4..1e-2:log or lstm,gru; the word {_DEFAULT_RANGES} adds the usual ones"
    )
    add_list_argument(parser, "--search", "NAME=RANGE", ranges)
    parser.add_argument("--no-prune", action="store_true", help="let every trial of a search finish")
    parser.add_argument(
        "--out", metavar="DIR", help="runs go to DIR/<configuration>/<seed> (default: runs/<recipe>-sweep)"
    )
    parser.add_argument(
        "--parallel", type=parse_count, metavar="N", help="runs at a time (default: as the cores allow)"
    )
    parser.add_argument("--ray", nargs="?", const="", metavar="ADDRESS", help="run on this cluster, or a private Ray")


def run(arguments: Namespace) -> None:
    is_search = bool(arguments.search) or arguments.trials is not None
    _refuse_misfits(arguments, is_search)
    flag, typed = ("--search", arguments.search) if is_search else ("--grid", arguments.grid)
    given = split_assignments([each for each in typed if not (is_search and each == _DEFAULT_RANGES)], flag)
    changes = fit.Changes(arguments)
    changes.refuse_again(given, flag)
    if "engine.out" in changes.given_by or ("engine.seed" in changes.given_by and not is_search):
        raise UsageError("A sweep sets engine.seed and engine.out itself. Use --seeds and --out.")
    seeds = {} if arguments.seeds is None else {"seeds": (parse_count if is_search else parse_seeds)(arguments.seeds)}
    recipes = _recipes(arguments, changes, is_search)
    first = next(iter(recipes.values()))
    name = "-".join(dict.fromkeys(each._origin.name or arguments.algo.lower() for each in recipes.values()))
    out = arguments.out or Path("runs", f"{name}-{'search' if is_search else 'sweep'}")
    how: Settings = {"out": out, "parallel": arguments.parallel, "ray_address": arguments.ray or None, **seeds}
    how["backend"] = "local" if arguments.ray is None else "ray"

    from lightrl import experiments
    from lightrl.console.choosing import make_console
    from lightrl.engine.signatures import type_in

    values = {key: _values(key, each, type_in(first, key), flag) for key, each in given.items()}
    if is_search:
        how |= {"default_ranges": _DEFAULT_RANGES in typed, "prune": not arguments.no_prune}
        trials = 20 if arguments.trials is None else arguments.trials
        runs = experiments.search(first, ranges=values or None, trials=trials, **how)
    else:
        runs = experiments.sweep(recipes, grid=values, index=arguments.index, dry_run=arguments.list, **how)
    console, best = make_console(True), Path(out, "best.py")
    if arguments.list:
        for number, each in enumerate(runs, arguments.index or 0):
            print(text.printable(f"{number}  {each['setting']}  seed {each['seed']}  {each['status']}"))
    elif is_search and best.is_file():
        console.command(f"lightrl fit --recipe {text.quoted(best)}")
    else:
        console.command(f"lightrl report {text.quoted(out)}")
    if failed := sum(each["status"] == "failed" for each in runs):
        raise RunError(f"{failed} of {len(runs)} runs failed. The same command tries them again.")
    if all(each["status"] == "diverged" for each in runs):
        raise RunError("Every trial became NaN or infinite. Run `lightrl check`, and see the trials' logs.")


def _refuse_misfits(arguments: Namespace, is_search: bool) -> None:
    if arguments.recipe is None and arguments.algo is None:
        raise UsageError("One of --recipe and --algo is required. See `lightrl sweep --help`.")
    if is_search and (arguments.grid or arguments.list or arguments.index is not None):
        raise UsageError("A search chooses its own runs. Leave out --grid, --list and --index.")
    if arguments.no_prune and not is_search:
        raise UsageError("--no-prune is for a search, which needs --trials or --search.")


def _recipes(arguments: Namespace, changes: fit.Changes, is_search: bool) -> dict[str, "Recipe"]:
    """One for each method on each task, by its folder's name. A lone one needs none."""
    kind = "algo" if arguments.recipe is None else "recipe"
    methods, tasks = _parted(getattr(arguments, kind)), [None] if arguments.env is None else _parted(arguments.env)
    pairs = list(product(methods, tasks))
    if is_search and len(pairs) > 1:
        raise UsageError("A search is for one method on one task. Start one for each.")
    names = ["-".join(_short(each) for each in pair if each) for pair in pairs] if len(pairs) > 1 else [""]
    if len(set(names)) < len(names):  # classes of one name, in two files
        names = ["-".join(filter(None, pair)) for pair in pairs]
    recipes = {}
    for name, (method, task) in zip(names, pairs, strict=True):
        recipe = fit.described_recipe(Namespace(**vars(arguments) | {kind: method, "env": task}))
        try:
            recipes[name] = changes.applied_to(recipe)
        except SettingError as error:
            if len(methods) == 1:
                raise
            remedy = "If it is another method's, sweep that one by itself into the same --out, and give it in --grid."
            raise UsageError(f"{error} {remedy}") from None
    if len(budgets := {each.algorithm.default_frames for each in recipes.values()}) > 1 and kind == "algo":
        for each in recipes.values():  # only equal budgets compare
            each.engine = each.engine.replace(frames=each.engine.frames or max(budgets))
    return recipes


def _parted(typed: str) -> list[str]:
    """At its commas, unless they are in a file's name."""
    is_one = any(os.path.exists(os.path.expanduser(each)) for each in (typed, typed.rpartition(":")[0]))
    return [typed] if is_one else list(dict.fromkeys(filter(None, map(str.strip, typed.split(","))))) or [typed]


def _short(typed: str) -> str:
    name = Path(typed).stem if typed.endswith(".py") or os.path.exists(typed) else typed.rpartition(":")[2]
    return name.replace("/", "-")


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
