"""File descriptors whose closing must mean that this very process has ended."""

import os

_own: set[int] = set()


def keep_from_forks(fd: int) -> int:
    """A forked child gets /dev/null in its place. Close it with `close`."""
    _own.add(fd)
    return fd


def close(fd: int) -> None:
    _own.discard(fd)
    os.close(fd)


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
