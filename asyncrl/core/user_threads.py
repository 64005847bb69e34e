"""Keeping the threads and processes that an env leaves running from holding up the program's exit."""

import atexit
import functools
import multiprocessing
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

_GRACE_SEC = 2.0
_local = threading.local()
_started: weakref.WeakSet[threading.Thread | BaseProcess] = weakref.WeakSet()


@contextmanager
def in_background() -> Iterator[None]:
    """Make threads started in this block daemons. At exit, they and any processes started here get a grace period."""
    _install()
    before, was_active = set(multiprocessing.active_children()), getattr(_local, "active", False)
    _local.active = True
    try:
        yield
    finally:
        _local.active = was_active
        _started.update(set(multiprocessing.active_children()) - before)


def end_background_work() -> None:
    deadline = time.monotonic() + _GRACE_SEC
    for child in list(_started):
        if isinstance(child, threading.Thread):
            child.join(max(deadline - time.monotonic(), 0))
        elif child in multiprocessing.active_children():
            child.join(0 if child.daemon else max(deadline - time.monotonic(), 0))
            child.kill()


@functools.cache
def _install() -> None:
    """A thread cannot be made a daemon once it has started, and Python waits for any other before `atexit` runs."""
    import multiprocessing.util  # noqa: F401  (so that its exit handler, which joins every child, runs after ours)

    start = threading.Thread.start

    @functools.wraps(start)
    def start_as_daemon(thread: threading.Thread) -> None:
        daemonize = getattr(_local, "active", False) and not thread.daemon
        if daemonize:
            thread.daemon = True
        start(thread)
        if daemonize:
            _started.add(thread)

    threading.Thread.start = start_as_daemon  # type: ignore[method-assign, assignment]
    atexit.register(end_background_work)
