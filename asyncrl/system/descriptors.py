"""File descriptors whose closing must mean that this very process has ended."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_own: set[int] = set()


def keep_from_forks(fd: int) -> int:
    """A forked child gets /dev/null in its place. Close it with `close`."""
    _own.add(fd)
    return fd


def close(fd: int) -> None:
    _own.discard(fd)
    os.close(fd)


@contextmanager
def silenced() -> Iterator[None]:
    """A process that is started within has nowhere to print."""
    kept, nowhere = {fd: os.dup(fd) for fd in (1, 2)}, os.open(os.devnull, os.O_WRONLY)
    try:
        for fd in kept:
            os.dup2(nowhere, fd)
        yield
    finally:
        for fd, copy in kept.items():
            os.dup2(copy, fd)
            os.close(copy)
        os.close(nowhere)


def fill_standard_streams() -> None:
    """If one is closed, the next file to be opened would take its number, and whatever is printed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _let_go() -> None:
    with open(os.devnull, "wb") as nothing:  # noqa: PTH123
        while _own:
            os.dup2(nothing.fileno(), _own.pop(), inheritable=False)


os.register_at_fork(after_in_child=_let_go)
