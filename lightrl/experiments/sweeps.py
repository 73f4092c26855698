"""`lightrl sweep`: recipes on several seeds, for each combination of some settings."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lightrl.aliases import Plain, Results, Settings
from lightrl.config import checks, serialization
from lightrl.engine import Engine
from lightrl.engine.starting import adopt_networks
from lightrl.envs.factory import Env
from lightrl.errors import UsageError, option
from lightrl.experiments import baselines
from lightrl.experiments.board import Board, Entry
from lightrl.experiments.results import finished_summary
from lightrl.recipe import Recipe
from lightrl.storage import layout
from lightrl.storage.description import project_for
from lightrl.storage.experiment import ENGINE_SETTINGS, Difference, Experiment, describe_task, task_as_text

MOST_RUNS = 100_000
AnyRecipe: TypeAlias = Recipe | str | os.PathLike[str]


def sweep(
    recipe: AnyRecipe | Mapping[str, AnyRecipe],
    *,
    out: str | os.PathLike[str],
    seeds: int | Iterable[int] = 5,
    grid: Mapping[str, Iterable[object]] | None = None,
    index: int | None = None,
    dry_run: bool = False,
    parallel: int | None = None,
    backend: str = "local",
    ray_address: str | None = None,
    console: bool = True,
) -> list[Results]:
    """Runs into `out/<configuration>/<seed>`. A failed run stops no other; a second call does what is missing.

    Args:
        recipe: a `Recipe`, a recipe file or a shipped recipe's name; or a dict of several, by their folders' names.
        seeds: how many, counting from 0, or the seeds themselves.
        grid: the values to try for each setting, as in {"algorithm.lr": [1e-3, 3e-4]}.
        index: run only the cell at this place among the results, counting from 0, as one job of a cluster's array.
        dry_run: run nothing, and only return the cells.
        parallel: runs at a time. None is as many as the cores allow.
        backend: "local", or "ray" to make each run a task on a cluster whose machines all see `out`.
        ray_address: that cluster's. None starts a private Ray on this machine.

    Returns:
        For each run its `setting`, `changes`, `seed`, `folder`, `status`, `score` and `error`.
    """
    named = recipe.items() if isinstance(recipe, Mapping) else [("", recipe)]
    bases = {name: with_stored_defaults(each, Path(out)) for name, each in named}
    is_count = isinstance(seeds, str) or not isinstance(seeds, Iterable)
    chosen = listed("seeds", range(checks.whole("seeds", seeds, high=MOST_RUNS)) if is_count else seeds)
    chosen = [checks.whole("seed", seed, 0) for seed in chosen]
    axes = {key: listed(key, values) for key, values in (grid or {}).items()}
    refuse_own_settings(axes)
    if not (bases and chosen and all(axes.values())):
        raise UsageError("A sweep needs a recipe, a seed, and at least one value for each setting in its grid.")
    runs = len(bases) * math.prod(map(len, [chosen, *axes.values()]))
    checks.whole("The number of runs in a sweep", runs, high=MOST_RUNS)
    board = Board(runs if index is None else 1, parallel, backend, ray_address, console)
    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    settings = {_folder_name(name, each, base): (base, each) for name, base in bases.items() for each in combinations}
    cells = list(itertools.product(settings, dict.fromkeys(chosen)))
    own = cells if index is None else [cells[checks.whole("index", index, 0, high=len(cells) - 1)]]
    entries = [make_entry(settings[name][0], Path(out), name, settings[name][1], seed) for name, seed in own]
    if not dry_run:
        board.runs = len(entries)
        board.run_entries(entries)
        board.print_runs()
        _keep_random_play(settings, [name for name, seed in own if seed == chosen[0]], Path(out))
    return [entry.outcome() for entry in entries]


def _keep_random_play(settings: Mapping[str, tuple[Recipe, Settings]], own: list[str], out: Path) -> None:
    """A report over several tasks needs it, and plays only published ones itself. A task's first cell does this."""
    firsts: dict[str, tuple[str, Engine, Any]] = {}
    for name, (base, changes) in settings.items():
        recipe = base.override(changes) if changes else base
        task = recipe.algorithm.problem.task(recipe.engine.eval_env or recipe.env)
        firsts.setdefault(str(task), (name, recipe.engine, task))
    for name, engine, task in firsts.values() if len(firsts) > 1 else ():
        if name in own and isinstance(task, Env) and not baselines.is_published(serialization.encode(task)):
            with suppress(Exception):  # a team's game has no such score, and the task's own faults are told by its runs
                baselines.evaluate_baseline(
                    baselines.RANDOM, task, out=out, engine=baselines.random_engine(engine.settings)
                )


def listed(name: str, values: object) -> list[Any]:
    """From a list, a range, an array or a lone value. It stops reading at more than a sweep can have."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return list(checks.several(values))
    some = list(itertools.islice(values, MOST_RUNS + 1))
    if len(some) > MOST_RUNS:
        raise UsageError(f"{name} can have at most {MOST_RUNS:,} values. Give fewer.")
    return [each.tolist() if isinstance(each, np.generic) else each for each in some]


def refuse_own_settings(keys: Iterable[str]) -> None:
    if taken := set(keys) & {"engine.seed", "engine.out"}:
        raise UsageError(f"A sweep sets {taken.pop()} itself. Use its seeds and its out.")


def with_stored_defaults(recipe: AnyRecipe, out: Path) -> Recipe:
    """Where a default has changed since the folder's first runs, further ones keep theirs, so that all compare."""
    base = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    algorithm, kept = base.algorithm, {}
    defaults = {name: each for name, each in algorithm._defaults.items() if name not in algorithm._given}
    defaults = serialization.encode(defaults)
    for path in out.expanduser().glob(f"*/*/{layout.CONFIG}"):
        config = layout.read_config(path.parent)
        if config["algorithm"]["$class"].rpartition(":")[2] == type(algorithm).__qualname__:
            unset = Experiment.in_config(config).defaults
            for name, value in config["algorithm"]["settings"].items():
                is_ours = f"algorithm.{name}" in unset and not serialization.mentions_user_code(value)
                if is_ours and serialization.as_text(value) != serialization.as_text(defaults.get(name, value)):
                    kept[f"algorithm.{name}"] = serialization.decode(value)
    return base.override(kept) if kept else base


def make_entry(base: Recipe, out: Path, name: str, changes: Settings, seed: int, *, can_extend: bool = True) -> Entry:
    """Refuses a bad value, or a folder that holds another experiment, before anything starts.

    Args:
        can_extend: whether a run that is there may go on to another budget.
    """
    folder = out.expanduser().resolve() / name / str(seed)
    entry = Entry(name, base.override(changes | {"engine.seed": seed, "engine.out": folder}), changes)
    if not (folder / layout.CONFIG).is_file():
        return entry
    config, summary = layout.read_config(folder), finished_summary(folder)
    entry.refresh()
    before, now = config["engine"]["settings"]["frames"], entry.recipe.engine.frames
    if now is None:
        now = before if "frames" in config.get("automatic", ["frames"]) else entry.recipe.algorithm.default_frames
    has_room = now > before or (summary is None and now > entry.frames)
    difference = _difference(entry.recipe, folder, config)
    if not difference and now != before and not (can_extend and has_room and entry.recipe.engine.frames):
        difference = f"its budget is {before:,} frames, not {now:,}"
    if difference:
        raise UsageError(f"{folder} holds another experiment: {difference}. Choose another {option('out')}.")
    if summary and now == before:
        entry.status = "finished"
    return entry


def _difference(recipe: Recipe, folder: Path, config: Plain) -> str:
    """In all but the budget."""
    algorithm, engine, stored = recipe.algorithm, recipe.engine, Experiment.in_config(config)
    adopt_networks(engine._freeze().init_from, algorithm)
    project = project_for(recipe._origin, recipe.env, folder)
    found = Experiment.of(algorithm, recipe.env, project).differences(stored)
    workers = algorithm.default_workers if engine.workers is None else engine.workers
    usual = {"workers": workers, "num_envs": max(algorithm.default_num_envs, workers)}
    for name in ENGINE_SETTINGS:
        now = serialization.encode(getattr(engine, name))
        before = config["engine"]["settings"].get(name, engine._defaults.get(name, now))
        if now is None and name in usual:  # the config has what the run made of that
            now = before if name in config.get("automatic", usual) else usual[name]
        if name == "eval_env" and now is not None and config.get(name):  # which also has the digest of its code
            before, now = map(
                task_as_text, (config[name], describe_task(algorithm.problem.task(engine.eval_env), project))
            )
        if name != "frames" and now != before:
            found.append(Difference(f"engine.{name}", *map(serialization.as_text, (before, now))))
    if stored.changed_at and not found:
        return f"it was resumed with changes at frame {stored.changed_at[0]:,}"
    return "; ".join(map(str, found))


def _folder_name(first: str, changes: Settings, base: Recipe) -> str:
    """Safe on any file system. Where that costs a character, a digest keeps names apart."""
    name = ",".join(filter(None, [first, *(f"{key.partition('.')[2]}={value}" for key, value in changes.items())]))
    safe = re.sub(r"[^\w=,.+-]+", "_", name).strip("_").lstrip(".")[:100]
    digest = hashlib.sha256((first + json.dumps(serialization.encode(changes))).encode()).hexdigest()[:6]
    return (name if safe == name else f"{safe}-{digest}") or base._origin.name or "default"
