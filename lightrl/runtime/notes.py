"""Warnings from deep inside a run, such as of an observation outside its space. Each is given once."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

from lightrl.runtime import scopes

NEW_EPISODES = "new episodes"


class Note(NamedTuple):
    topic: str  # notes on one topic count as the same
    message: str


_listener: ContextVar[Callable[[Note], None] | None] = ContextVar("listener", default=None)


def warn(topic: str, message: str) -> None:
    if (listener := _listener.get()) is None:
        warnings.warn(message, stacklevel=2)
    else:
        listener(Note(topic, message))


def sent_to(listener: Callable[[Note], None]) -> AbstractContextManager[None]:
    topics = set()

    def once(note: Note) -> None:
        if note.topic not in topics:
            topics.add(note.topic)
            listener(note)

    return scopes.variable(_listener, once)
