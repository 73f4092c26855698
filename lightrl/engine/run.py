"""What hooks are given, and the base class of callbacks that use them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.hooks import Hooks
from lightrl.console.plain import Console
from lightrl.runtime.clock import Clock


class Callback(Hooks, lightning.Callback):
    """A Lightning callback that also has the hooks of `lightrl.algorithms.hooks.Hooks`."""


class Run:
    """One call of `Engine.fit`.

    Attributes:
        algorithm: what is being trained.
        folder: the run folder.
    """

    def __init__(
        self, algorithm: Algorithm, folder: Path, console: Console, listeners: Sequence[Any], seed: int
    ) -> None:
        self.algorithm, self.folder, self._console, self._seed = algorithm, folder, console, seed
        self._hooks = {
            name: [getattr(each, name) for each in listeners if getattr(type(each), name, default) is not default]
            for name, default in vars(Hooks).items()
            if name.startswith("on_")
        }

    @property
    def clock(self) -> Clock:
        """`frames`, `updates`, `episodes`, the frame `budget`, and `progress` from 0 to 1."""
        return self.algorithm.clock

    def stop(self) -> None:
        """Ends the run after this batch, with a last evaluation and checkpoint. It can be resumed."""
        self.algorithm.trainer.should_stop = True

    def say(self, message: str) -> None:
        """Shows a line among the console's events."""
        self._console.event(self.clock.frames, "note", message)

    def _is_heard(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def _announce(self, hook: str, *news: Any) -> None:
        for listener in self._hooks[hook]:
            listener(self, *news)
