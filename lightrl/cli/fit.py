"""Train from a recipe or with an algorithm's defaults, or continue a run."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lightrl.cli import parsing
from lightrl.cli.parsing import add_wrapper_argument, parse_count, with_wrappers
from lightrl.config.setting_types import SettingType
from lightrl.config.shipped import find_recipe, recipes_for
from lightrl.errors import UsageError, suggest
from lightrl.runtime import fork_server
from lightrl.storage import layout

if TYPE_CHECKING:
    from lightrl.algorithms import Algorithm
    from lightrl.recipe import Recipe

_ENGINE_FLAGS = ("init_from", "frames", "workers", "accelerator", "tensorboard", "wandb")


def add_recipe_arguments(parser: ArgumentParser) -> None:
    """Those that `sweep` has too."""
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--recipe", metavar="FILE", help="a recipe file, or a name from `lightrl recipes`")
    what.add_argument("--algo", metavar="NAME", help="ppo, sac, ..., file.py:Class or module:Class; needs --env")
    sources = "a Gymnasium id, module:Class, file.py:Class or envpool:Id; or data, as minari:ID, .npz or .hdf5"
    parser.add_argument("--env", help=sources)
    add_wrapper_argument(parser)
    parser.add_argument("--eval-env", metavar="ENV", help="evaluate on this one; it gets any --wrapper too")
    parser.add_argument("--init-from", metavar="RUN", help="start from that run's weights and normalisers")
    parser.add_argument("--trust", action="store_true", help="let a data set import the environment that it names")
    parser.add_argument("--frames", type=parse_count, metavar="N", help="the budget in all, such as 500k or 2M")
    parser.add_argument("--workers", type=parse_count, metavar="N", help="collecting processes; 0 collects in this one")
    parser.add_argument("--accelerator", metavar="DEVICE", help="the learner's: cpu, gpu, cuda:N, mps or auto")
    parser.add_argument("--tensorboard", action="store_const", const=True, help="also log to TensorBoard")
    parser.add_argument(
        "--wandb", nargs="?", const=True, type=_project, metavar="PROJECT", help="also log to Weights & Biases"
    )
    changes = "change any algorithm.*, engine.* or env.* setting, as in algorithm.lr=1e-3; see `lightrl settings`"
    parsing.add_list_argument(parser, "--set", "NAME=VALUE", changes)


def _project(text: str) -> str | bool:
    """`--wandb no` names no project."""
    switch = parsing.parse_value(text, SettingType(flag=True, text=True)) if text.isalpha() else text
    return switch if isinstance(switch, bool) else text


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--seed", type=parse_count, metavar="N", help="of everything random")
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
    parser.add_argument(
        "--resume",
        metavar="RUN",
        help="a run folder to continue, which executes its copy of the recipe; or auto, beside --recipe or --algo, "
        "to start the run or continue it",
    )


class Changes:
    """What `--set` and the flags for the Engine's settings ask for. No setting may be given in two ways."""

    def __init__(self, arguments: Namespace, *more_flags: str) -> None:
        given = {name: value for name, value in vars(arguments).items() if value is not None}
        flags = [name for name in (*_ENGINE_FLAGS, *more_flags) if name in given]
        self._values = {f"engine.{name}": given[name] for name in flags}
        flags += ["eval_env"] if "eval_env" in given else []
        self.given_by = {f"engine.{name}": f"--{name.replace('_', '-')}" for name in flags}
        self._texts = parsing.split_assignments(arguments.set)
        if "env" in given and "env.source" in self._texts:
            raise UsageError("Both --env and --set give env.source. Leave one out.")
        self.refuse_again(self._texts, "--set")
        self.given_by |= dict.fromkeys(self._texts, "--set")

    def refuse_again(self, keys: Iterable[str], flag: str) -> None:
        """Refuses keys that would replace what has been given, or the object that holds it."""
        for key in keys:
            for earlier, other_flag in self.given_by.items():
                if earlier == key or earlier.startswith(f"{key}."):
                    raise UsageError(f"Both {other_flag} and {flag} give {earlier}. Leave one out.")

    def applied_to(self, recipe: "Recipe") -> "Recipe":
        from lightrl.engine.signatures import type_in

        of_env = {key: text for key, text in self._texts.items() if re.fullmatch(r"env\.[^.]+", key)}
        recipe.env = parsing.with_arguments(recipe.env, of_env)
        others = {key: text for key, text in self._texts.items() if key not in of_env}
        return recipe.override(parsing.parse_values(others, partial(type_in, recipe)) | self._values)


def described_recipe(arguments: Namespace) -> "Recipe":
    if arguments.algo is not None and arguments.env is None:
        raise UsageError("--algo needs --env, as in --algo ppo --env CartPole-v1.")
    file = None if arguments.recipe is None else find_recipe(arguments.recipe)
    if _seems_to_have_workers(arguments, file):
        fork_server.start_early()

    from lightrl.data.dataset import Dataset
    from lightrl.recipe import Recipe, read_recipe
    from lightrl.storage.description import Origin

    if file is not None:
        recipe = read_recipe(file)
        recipe.env = recipe.env if arguments.env is None else recipe.algorithm.problem.task(arguments.env)
    else:
        recipe = Recipe(named_method(arguments.algo)(), arguments.env)
        if tuned := recipes_for(arguments.env, type(recipe.algorithm).__name__):
            advice = f"A tuned recipe for this task, with the method that suits it: lightrl fit --recipe {tuned[0]}"
            recipe._origin = Origin(notices=(advice,))
    if arguments.trust and isinstance(recipe.env, Dataset):
        recipe.env = recipe.env.replace(trust=True)
    recipe.env = with_wrappers(recipe.env, arguments.wrapper)
    return _with_eval_env(recipe, arguments)


def _with_eval_env(recipe: "Recipe", arguments: Namespace) -> "Recipe":
    if source := arguments.eval_env or (arguments.wrapper and recipe.engine.eval_env):
        recipe.engine = recipe.engine.replace(
            eval_env=with_wrappers(recipe.algorithm.problem.task(source), arguments.wrapper)
        )
    return recipe


def _seems_to_have_workers(arguments: Namespace, recipe: Path | None) -> bool:
    """A guess from the text alone, which is all there is before the imports. A wrong one costs only time."""
    if arguments.workers is not None:
        return arguments.workers != 0
    text = " ".join(arguments.set).encode() + (b"" if recipe is None else recipe.read_bytes())
    return (arguments.algo or "").lower() in ("a3c", "impala") or bool(re.search(rb"\bworkers=[1-9]", text))


def named_method(name: str) -> type["Algorithm"]:
    from lightrl.algorithms import METHODS, Algorithm
    from lightrl.config import user_code

    if name.endswith(".py"):
        raise UsageError(f"Name the class in that file too, as in --algo {name}:MyMethod.")
    if not user_code.is_name(name):
        if name.lower() not in METHODS:
            raise UsageError(f"There is no algorithm {name!r}. {suggest(name, METHODS)}")
        return METHODS[name.lower()]
    method = user_code.load_named(name)
    if not (isinstance(method, type) and issubclass(method, Algorithm)):
        raise UsageError(f"{name} is not an algorithm. Derive it from one of lightrl.algorithms, such as PPO.")
    return method


def run(arguments: Namespace) -> None:
    changes = Changes(arguments, "seed", "out")
    if arguments.recipe is not None or arguments.algo is not None:
        if arguments.resume not in (None, "auto"):
            raise UsageError(
                "--resume RUN has the run's own recipe. Leave out --recipe and --algo, or say --resume auto."
            )
        changes.applied_to(described_recipe(arguments)).fit(resume=arguments.resume)
        return
    if arguments.init_from is not None:
        raise UsageError("--init-from starts a new run, which needs its own --recipe or --algo.")
    if arguments.resume is None:
        raise UsageError("One of --recipe, --algo and --resume is required. See `lightrl fit --help`.")
    if arguments.resume == "auto" and not os.path.exists("auto"):
        raise UsageError("--resume auto goes beside the run's own --recipe or --algo, and its --out.")
    if arguments.env is not None or arguments.wrapper:
        raise UsageError("--resume continues in the run's own environment. Leave out --env and --wrapper.")
    checkpoint = layout.find_checkpoint(arguments.resume)

    from lightrl.loading import StoredRun

    changes.applied_to(_with_eval_env(StoredRun(checkpoint, trust=True).recipe(), arguments)).fit(resume=checkpoint)
