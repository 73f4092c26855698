"""The environments of training, wherever they live, as `run.envs` and an evaluation reach them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import torch

from lightrl.algorithms.base import Algorithm
from lightrl.aliases import StateDict
from lightrl.collect.source import Setup
from lightrl.distributed import collectives
from lightrl.envs import simulators
from lightrl.envs.access import EnvRequest, with_change
from lightrl.errors import UsageError
from lightrl.runtime.seeding import global_state, restore_globals


class TrainingEnvs:
    """Holds the source of batches and passes requests to it. New environments are given those that last."""

    def __init__(self, algorithm: Algorithm, setup: Setup, *, is_resumed: bool) -> None:
        self._algorithm, self._setup, self._changes, self._is_resumed = algorithm, setup, setup.env_changes, is_resumed
        self.first_state: StateDict | None = None  # the source's, from a checkpoint
        self.last_state: StateDict | None = None  # once the source has been given up
        self._stage = "early"  # then "open", and "closed"
        self._early: list[EnvRequest] = []

    def make_source(self) -> tuple[str, str]:
        """Returns a label and a line that describe it."""
        self.source = self._algorithm.make_source(self._setup)
        return self.source.describe(self._setup)

    def __call__(self, request: EnvRequest) -> list[Any]:
        if self._stage == "closed":
            raise UsageError("The run's environments are closed. Reach them from a hook that comes before on_finish.")
        answers = []
        if self._stage == "early" and request.kind == "set":  # so that it holds from the first episode
            self._early.append(request)
        else:
            self.ensure_started()
            answers = self.source.ask_envs(request)
        if request.lasts:
            self._changes[:] = with_change(self._changes, request)
        return answers

    def ensure_started(self) -> None:
        """Environments that came out of a checkpoint have not had what was set since."""
        if self._stage == "early":
            self.lost, self._stage = self.source.start(self.first_state), "open"
            for request in self._early if self._is_resumed else ():
                self(request)

    def close(self) -> None:
        self._stage = "closed"
        self.source.close()

    def can_be_saved(self) -> bool:
        state = self.source.state_dict()
        return state is None or state.get("collectors") is not None

    @contextmanager
    def closed(self) -> Iterator[None]:
        state, generators = self.source.state_dict(), global_state()
        self.source.close()
        try:
            yield
        finally:
            self.make_source()
            self.source.start(state)
            restore_globals(generators)

    def give_up(self) -> None:
        """Saves their state, and lets go of them for good."""
        self.last_state = self.source.state_dict()
        simulators.end_training()

    def follow_first_learner(self) -> None:
        """Only the first has the run's callbacks."""
        if collectives.world_size > 1:
            for request in collectives.gather(self._changes)[0]:
                if request not in self._changes:
                    self(request)

    def state_dict(self) -> list[list[Any]]:
        """The pickles are tensors, so only resuming unpickles them."""
        return [
            [*names, torch.frombuffer(bytearray(data), dtype=torch.uint8)]
            for *names, data in map(astuple, self._changes)
        ]

    def load_state_dict(self, state: Sequence[Any]) -> None:
        self._changes[:] = [EnvRequest(kind, name, data.numpy().tobytes()) for kind, name, data in state]
