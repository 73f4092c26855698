"""The events of a run. A `Callback`, an `Engine` subclass and an algorithm can each define any of these methods."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from lightrl.aliases import Plain, Results
from lightrl.collect.episodes import Episode
from lightrl.console.plain import Console
from lightrl.envs.access import EnvRequest
from lightrl.runtime.clock import Clock


class Environments:
    """A run's `envs`: every environment of training, through its wrappers. Those of evaluation are left alone.

    Results come as a list with one for each environment, or for each simulator that is many environments in one.
    """

    def __init__(self) -> None:
        self._ask: Callable[[EnvRequest], list[Any]] = lambda _: []

    def get_attr(self, name: str) -> list[Any]:
        """The attribute of each."""
        return self._ask(EnvRequest.of("get", name))

    def set_attr(self, name: str, value: object) -> None:
        """Gives each a copy of the value. It holds after a worker's restart, and after a resume."""
        self._ask(EnvRequest.of("set", name, value))

    def call(self, name: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Calls a method of each. The latest call of one whose name starts with `set_` holds as `set_attr` does."""
        return self._ask(EnvRequest.of("call", name, *args, **kwargs))


class Run:
    """One call of `Engine.fit`.

    Attributes:
        algorithm: what is being trained.
        folder: the run folder.
        envs: the environments of training.
    """

    def __init__(self, algorithm: Any, folder: Path, console: Console, seed: int) -> None:
        self.algorithm, self.folder, self._console, self._seed = algorithm, folder, console, seed
        self._is_stopping = False
        self.envs = Environments()

    @property
    def clock(self) -> Clock:
        """`frames`, `updates`, `episodes`, the frame `budget`, and `progress` from 0 to 1."""
        return self.algorithm.clock

    def stop(self) -> None:
        """Ends the run after this batch, with a last evaluation and checkpoint. It can be resumed."""
        self._is_stopping = True

    def say(self, message: str) -> None:
        """Shows a line among the console's events."""
        self._console.event(self.clock.frames, "note", message)


class Hooks:
    """All of them are called in the main process."""

    def on_start(self, run: Run) -> None:
        """The folder and the optimisers exist, and any checkpoint is restored. No worker has started."""

    def on_rollout(self, run: Run, batch: TensorDict) -> None:
        """A [B, T] rollout has arrived. It is not yet learned from, except under A3C, whose workers send a copy."""

    def on_episode(self, run: Run, episode: Episode) -> None:
        """A training episode has ended. `episode` has `total_reward`, `length` and the task's `metrics`."""

    def on_evaluation(self, run: Run, results: Results) -> None:
        """An evaluation has ended, with what `Engine.evaluate` would return, but for the `returns`."""

    def on_metrics(self, run: Run, row: dict[str, float]) -> None:
        """A row has been added to metrics.csv."""

    def on_checkpoint(self, run: Run, path: Path) -> None:
        """A checkpoint file is complete. One save can write several: last, best and a numbered one."""

    def on_finish(self, run: Run, summary: Plain) -> None:
        """The run has ended or been stopped, and everything is saved."""
