"""Warnings from deep inside a run, such as of an observation outside its space. Each is given once."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

NEW_EPISODES = "new episodes"


class Note(NamedTuple):
    topic: str  # notes on one topic count as the same
    message: str


_listening = threading.local()


def warn(topic: str, message: str) -> None:
    if (listener := getattr(_listening, "listener", None)) is None:
        warnings.warn(message, stacklevel=2)
    else:
        listener(Note(topic, message))


@contextmanager
def sent_to(listener: Callable[[Note], None]) -> Iterator[None]:
    before, topics = getattr(_listening, "listener", None), set()

    def once(note: Note) -> None:
        if note.topic not in topics:
            topics.add(note.topic)
            listener(note)

    _listening.listener = once
    try:
        yield
    finally:
        _listening.listener = before
