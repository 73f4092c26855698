"""List the settings of a method, or of the Engine, with their defaults."""

import inspect
from argparse import ArgumentParser, Namespace

from lightrl.cli.fit import named_method
from lightrl.config.documentation import split


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="ppo, sac, ..., file.py:Class or module:Class; or engine")


def run(arguments: Namespace) -> None:
    from lightrl.console.choosing import make_console
    from lightrl.engine import Engine

    owner = Engine if arguments.name.lower() == "engine" else named_method(arguments.name)
    meanings, rows = split(owner.__doc__)[1], []
    for name, each in inspect.signature(owner).parameters.items():
        rows.append([name, "" if each.default is each.empty else repr(each.default), meanings.get(name, "")])
    title = f"{owner.__name__}: change one with --set {'engine' if owner is Engine else 'algorithm'}.NAME=VALUE"
    make_console(True).table(title, ["name", "default", "meaning"], rows)
