"""Find what is wrong with an environment, how fast it steps, and which algorithms fit it."""

import json
import statistics
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from lightrl.cli import parsing
from lightrl.errors import UsageError
from lightrl.runtime import text
from lightrl.storage import files


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--env", required=True, help="a Gymnasium id, module:Class, file.py:Class or envpool:Id")
    parsing.add_list_argument(parser, "--set", "env.NAME=VALUE", "an argument of its constructor")
    parsing.add_wrapper_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    from lightrl.envs.checker import check
    from lightrl.envs.factory import Env

    assignments = [f"env.{each.removeprefix('env.')}" for each in arguments.set]
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        env = parsing.with_arguments(Env(arguments.env), parsing.split_assignments(assignments))
        env = parsing.with_wrappers(env, arguments.wrapper)
        report = check(env)

        from lightrl.algorithms.capabilities import methods_that_fit
        from lightrl.console.choosing import make_console

    fitting = [] if report.spaces is None else methods_that_fit(report.spaces)
    random_return = statistics.mean(report.returns) if report.returns else None
    console = make_console(not arguments.json)
    if arguments.json:
        found = {"problems": list(report.problems.values()), "notes": report.notices, "algorithms": fitting}
        print(json.dumps(files.finite(found | {"random_return": random_return})))
    console.block(str(env), _lines(report, fitting, random_return))
    for line in report.traceback.splitlines():
        console.write(line)
    if report.problems:
        raise UsageError(f"{env} has {text.plural(len(report.problems), 'problem')}, listed above.")
    words = [text.quoted(arguments.env)]
    words += [f"--set {text.quoted(each)}" for each in assignments]
    words += [f"--wrapper {text.quoted(each)}" for each in arguments.wrapper]
    console.command(f"lightrl fit --algo {'ppo' if 'ppo' in fitting else 'mappo'} --env {' '.join(words)}")


def _lines(report: Any, fitting: list[str], random_return: float | None) -> list[tuple[str, str]]:
    lines = [] if report.spaces is None else [("spaces", str(report.spaces)), ("algorithms", ", ".join(fitting))]
    if report.info_keys:
        lines.append(("info_keys", ", ".join(report.info_keys)))
    if report.steps:
        lines.append(("speed", f"{text.count(report.steps / report.seconds)} steps/s on one core"))
    if random_return is not None:
        episodes = f"{text.plural(len(report.lengths), 'episode')} of {text.figure(statistics.mean(report.lengths))}"
        lines.append(("random play", f"a return of {text.figure(random_return)}, over {episodes} steps"))
    lines += [("problem", problem) for problem in report.problems.values()] or [("problems", "none found")]
    return lines + [("note", notice) for notice in report.notices]
