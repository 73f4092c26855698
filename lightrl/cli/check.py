"""Find what is wrong with an environment, how fast it steps, and which algorithms fit it."""

from argparse import ArgumentParser, Namespace

from lightrl.cli import parsing
from lightrl.errors import UsageError
from lightrl.runtime import text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--env", required=True, help="a Gymnasium id, module:Class, file.py:Class or envpool:Id")
    parsing.add_list_argument(parser, "--set", "env.NAME=VALUE", "an argument of its constructor")
    parsing.add_wrapper_argument(parser)


def run(arguments: Namespace) -> None:
    from lightrl.envs.diagnose import diagnose
    from lightrl.envs.factory import Env

    assignments = [f"env.{each.removeprefix('env.')}" for each in arguments.set]
    env = parsing.with_arguments(Env(arguments.env), parsing.split_assignments(assignments))
    env = parsing.with_wrappers(env, arguments.wrapper)
    report = diagnose(env)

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
    words = [text.quoted(arguments.env)]
    words += [f"--set {text.quoted(each)}" for each in assignments]
    words += [f"--wrapper {text.quoted(each)}" for each in arguments.wrapper]
    console.command(f"lightrl fit --algo {'ppo' if 'ppo' in fitting else 'mappo'} --env {' '.join(words)}")
