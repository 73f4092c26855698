"""What hooks are given, and the base class of callbacks that use them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lightning

from lightrl.algorithms.hooks import Hooks, Run
from lightrl.errors import RunError
from lightrl.runtime.signals import Aborted


class Callback(Hooks, lightning.Callback):
    """A Lightning callback that also has the hooks of `lightrl.algorithms.hooks.Hooks`."""


def _hooks_named(name: str, listeners: Sequence[object]) -> list[Callable[..., None]]:
    hooks = [getattr(each, name) for each in listeners if hasattr(each, name)]
    return [hook for hook in hooks if getattr(hook, "__func__", None) is not getattr(Hooks, name)]


class Events:
    """Calls the hooks. The first error in the user's code is held back until the run has been saved."""

    def __init__(self, run: Run, listeners: Sequence[object]) -> None:
        self.run, self.console = run, run._console
        self.failure: BaseException | None = None
        self._hooks = {name: _hooks_named(name, listeners) for name in vars(Hooks) if name.startswith("on_")}

    @property
    def stop_was_asked(self) -> bool:
        return self.run._is_stopping

    def is_heard(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def announce(self, hook: str, *news: Any) -> None:
        for listener in self._hooks[hook]:
            with self.holding_back():
                listener(self.run, *news)

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error

    @contextmanager
    def holding_back(self, exit_by: object = None) -> Iterator[None]:
        """`exit_by` names code whose `sys.exit` is a failure, and must not pass for the end of the run."""
        try:
            yield
        except Aborted:
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if exit_by is not None and isinstance(error, SystemExit):
                failure = RunError(f"{exit_by} called sys.exit({error.code!r}), which ended the run.")
                self.fail(failure)
                failure.__cause__ = error
            self.fail(error)
