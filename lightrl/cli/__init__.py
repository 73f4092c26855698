"""The `lightrl` command. Each command's file imports torch only once its arguments have been read."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence

import lightrl
from lightrl.cli import analyze, check, diagnose, evaluate, export, fit, recipes, record, report, settings, sweep
from lightrl.cli.parsing import Parser
from lightrl.errors import RunError, UsageError, on_command_line
from lightrl.runtime import scopes, text
from lightrl.storage import files
from lightrl.storage.layout import CHECKPOINTS, CONFIG

_COMMANDS = {
    "fit": fit,
    "eval": evaluate,
    "record": record,
    "analyze": analyze,
    "sweep": sweep,
    "report": report,
    "export": export,
    "check": check,
    "diagnose": diagnose,
    "settings": settings,
    "recipes": recipes,
}


def make_parser() -> Parser:
    parser = Parser(prog="lightrl", description="Train and evaluate reinforcement-learning agents.")
    parser.add_argument("--version", action="version", version=f"lightrl {lightrl.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(handler=command.run)
    return parser


def _exit(number: int, frame: object) -> None:
    """It raises nothing, since an exception would be lost if the signal came during a finaliser."""
    files.remove_drafts()
    os._exit(128 + number)


@scopes.variable(on_command_line, True)
def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 failed while running, 2 a mistake of the user's, 130 after Ctrl-C."""
    if "torch" not in sys.modules:
        # OpenMP's idle threads spin for milliseconds, which slows two runs that share cores some twenty times.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    parser = make_parser()
    try:
        arguments = parser.read(sys.argv[1:] if argv is None else argv)
        if "handler" not in arguments:
            parser.print_help()
            return 0
        # For `--env module:Class` and a project's own classes; but nothing is ever imported from a run folder.
        if os.getcwd() not in sys.path and not (os.path.isfile(CONFIG) and os.path.isdir(CHECKPOINTS)):
            sys.path.append(os.getcwd())
        if argv is None and arguments.handler in (record.run, export.run, evaluate.run, analyze.run, report.run):
            signal.signal(signal.SIGTERM, _exit)
        return arguments.handler(arguments) or 0
    except (UsageError, RunError) as error:
        lines = " ".join([str(error), *getattr(error, "__notes__", ())]).split("\n")
        print("lightrl:", "\n".join(map(text.printable, lines)), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1
