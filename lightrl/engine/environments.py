"""`run.envs`: the environments of training, wherever they live."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import torch

from lightrl.collect.source import Source
from lightrl.distributed import collectives
from lightrl.envs.access import EnvRequest, with_change
from lightrl.errors import UsageError


class EnvRequests:
    """Passes requests to the source, and keeps those that last in `changes`, which new environments are given.

    Args:
        started_source: gives the source, and starts it if need be.
    """

    def __init__(self, changes: list[EnvRequest], started_source: Callable[[], Source]) -> None:
        self._changes, self._started_source = changes, started_source
        self.stage = "early"  # then "open", and "closed"
        self._early: list[EnvRequest] = []

    def __call__(self, request: EnvRequest) -> list[Any]:
        if self.stage == "closed":
            raise UsageError("The run's environments are closed. Reach them from a hook that comes before on_finish.")
        answers = []
        if self.stage == "early" and request.kind == "set":  # so that it holds from the first episode
            self._early.append(request)
        else:
            answers = self._started_source().ask_envs(request)
        if request.lasts:
            self._changes[:] = with_change(self._changes, request)
        return answers

    def open(self, *, is_resumed: bool) -> None:
        """Environments that came out of a checkpoint have not had what was set since."""
        self.stage = "open"
        for request in self._early if is_resumed else ():
            self(request)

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
