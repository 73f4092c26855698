"""Find what is wrong with an environment, how fast it steps, and which algorithms fit it."""

from argparse import ArgumentParser, Namespace

from lightrl.cli.parsing import add_wrapper_argument, split_assignments, with_arguments, with_wrappers
from lightrl.errors import UsageError
from lightrl.runtime import text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--env", required=True, help="a Gymnasium id, module:Class, file.py:Class or envpool:Id")
    parser.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar="env.NAME=VALUE", help="an argument of its constructor"
    )
    add_wrapper_argument(parser)


def run(arguments: Namespace) -> None:
    from lightrl.envs.diagnose import diagnose
    from lightrl.envs.factory import Env

    env = with_arguments(Env(arguments.env), split_assignments(map(_in_full, arguments.set)))
    report = diagnose(env := with_wrappers(env, arguments.wrapper))

    from lightrl.algorithms.capabilities import methods_that_fit
    from lightrl.console.choosing import make_console

    lines, fitting = [], []
    if report.spaces is not None:
        fitting = methods_that_fit(report.spaces)
        lines += [("spaces", str(report.spaces)), ("algorithms", ", ".join(fitting))]
    if report.info_keys:
        lines.append(("info_keys", ", ".join(report.info_keys)))
    if report.steps:
        lines.append(("speed", f"{text.count(report.steps / report.seconds)} steps/s on one core"))
    if report.lengths:
        played = f"{text.figure(sum(report.lengths) / len(report.lengths))} steps on average under random actions"
        lines.append(("episodes", played))
    lines += [("problem", problem) for problem in report.problems.values()] or [("problems", "none found")]
    lines += [("note", notice) for notice in report.notices]
    console = make_console(True)
    console.block(str(env), lines)
    for line in report.traceback.splitlines():
        console.write(line)
    if report.problems:
        raise UsageError(f"{env} has {text.plural(len(report.problems), 'problem')}, listed above.")
    words = " ".join(map(text.quoted, [arguments.env, *_sets(arguments)]))
    console.command(f"lightrl fit --algo {'ppo' if 'ppo' in fitting else 'mappo'} --env {words}")


def _in_full(assignment: str) -> str:
    return f"env.{assignment.removeprefix('env.')}"


def _sets(arguments: Namespace) -> list[str]:
    sets = [word for assignment in arguments.set for word in ("--set", _in_full(assignment))]
    return sets + [word for wrapper in arguments.wrapper for word in ("--wrapper", wrapper)]
