"""Which console suits where the output goes."""

import sys

import rich.console

from lightrl.console.live import LiveConsole
from lightrl.console.plain import Console, Silent


def make_console(enabled: bool) -> Console:
    if not enabled:
        return Silent()
    terminal = rich.console.Console(markup=False, emoji=False, highlight=False)
    is_plain = terminal.is_jupyter or terminal.is_dumb_terminal or not sys.stdout.isatty()
    return Console() if is_plain else LiveConsole(terminal)
