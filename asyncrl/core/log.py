"""Where the messages of the `asyncrl` logger go.

A run prints the messages, including its workers', and writes them to its train.log. Several runs can share a process,
so the destination is a context variable: start a thread that logs with `contextvars.copy_context().run`. Outside any
run, warnings go to standard error. Debug messages go only to train.log.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Destination = Callable[[int, str], None]
"""Takes a message's level and text."""


def to_stderr(level: int, text: str, minimum: int = logging.WARNING) -> None:
    if level >= minimum:
        print(text, file=sys.stderr)


_destination: ContextVar[Destination] = ContextVar("asyncrl log destination", default=to_stderr)


class _Router(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _destination.get()(record.levelno, record.getMessage())


def reset_handlers() -> None:
    """Remove the user's handlers. Called in a forked worker, since the main process handles its messages."""
    _LOGGER.handlers = [_ROUTER]


@contextmanager
def routed_to(destination: Destination) -> Iterator[None]:
    token = _destination.set(destination)
    try:
        yield
    finally:
        _destination.reset(token)


@contextmanager
def captured() -> Iterator[list[str]]:
    """Collect the messages, for a caller that shows them later or not at all."""
    texts: list[str] = []
    with routed_to(lambda level, text: texts.append(text)):
        yield texts


_ROUTER = _Router()
_LOGGER = logging.getLogger("asyncrl")
_LOGGER.addHandler(_ROUTER)
_LOGGER.setLevel(logging.DEBUG)
_LOGGER.propagate = False  # a handler on the root logger would print each message a second time
