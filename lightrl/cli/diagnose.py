"""Say why a run does not learn."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lightrl.storage import layout


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    from lightrl.diagnosis import diagnose

    folder = Path(arguments.run).expanduser()
    if not (folder / layout.CONFIG).is_file():
        checkpoint = layout.find_checkpoint(folder)  # which says what is amiss
        folder = layout.run_folder_of(checkpoint) or checkpoint.parent
    findings = diagnose(folder)
    if arguments.json:
        print(json.dumps({"findings": findings}))
        return

    from lightrl.console.choosing import make_console

    console = make_console(True)
    console.findings(findings)
    if layout.read_summary(folder) is None:
        console.write(f"{folder} has not finished. It is going on, was killed, or failed with an error that says why.")
    if not findings:
        console.write(
            "Its metrics show no sign of trouble. If it learns too little, try `lightrl check` and more frames."
        )
