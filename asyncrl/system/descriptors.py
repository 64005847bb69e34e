"""File descriptor helpers: keeping descriptors out of forked children, and redirecting the standard streams."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_private_fds: set[int] = set()


def keep_from_forks(fd: int) -> int:
    """Replace `fd` with /dev/null in forked children, so that it closes when this process ends. Close with `close`."""
    _private_fds.add(fd)
    return fd


def close(fd: int) -> None:
    _private_fds.discard(fd)
    os.close(fd)


@contextmanager
def silenced() -> Iterator[None]:
    """Redirect stdout and stderr to /dev/null, which processes started in this block inherit."""
    saved, devnull = {fd: os.dup(fd) for fd in (1, 2)}, os.open(os.devnull, os.O_WRONLY)
    try:
        for fd in saved:
            os.dup2(devnull, fd)
        yield
    finally:
        for fd, copy in saved.items():
            os.dup2(copy, fd)
            os.close(copy)
        os.close(devnull)


def fill_standard_streams() -> None:
    """Open /dev/null on any closed standard stream. Otherwise the next file opened would get its number and output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _release_in_child() -> None:
    with open(os.devnull, "wb") as devnull:  # noqa: PTH123
        while _private_fds:
            os.dup2(devnull.fileno(), _private_fds.pop(), inheritable=False)


os.register_at_fork(after_in_child=_release_in_child)
