"""Changing a value for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


@contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def variable(context: ContextVar, value: object) -> Iterator[None]:
    token = context.set(value)
    try:
        yield
    finally:
        context.reset(token)
