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
    """Threads that this thread starts within are daemons. At exit they, and its processes, get a moment to end."""
    _install()
    before, outer = set(multiprocessing.active_children()), getattr(_local, "active", False)
    _local.active = True
    try:
        yield
    finally:
        _local.active = outer
        _started.update(set(multiprocessing.active_children()) - before)


def end_background_work() -> None:
    deadline = time.monotonic() + _GRACE_SEC
    for work in list(_started):
        if isinstance(work, threading.Thread):
            work.join(max(deadline - time.monotonic(), 0))
        elif work in multiprocessing.active_children():
            work.join(0 if work.daemon else max(deadline - time.monotonic(), 0))
            work.kill()


@functools.cache
def _install() -> None:
    """A thread cannot be made a daemon once it has started, and Python waits for any other before `atexit` runs."""
    import multiprocessing.util  # noqa: F401  (so that its exit handler, which joins every child, runs after ours)

    start = threading.Thread.start

    @functools.wraps(start)
    def start_as_daemon(thread: threading.Thread) -> None:
        changes = getattr(_local, "active", False) and not thread.daemon
        if changes:
            thread.daemon = True
        start(thread)
        if changes:
            _started.add(thread)

    threading.Thread.start = start_as_daemon  # type: ignore[method-assign, assignment]
    atexit.register(end_background_work)
