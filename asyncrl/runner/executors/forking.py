"""Whether workers may be forked from the main process, which saves seconds of imports and the memory that those take.

A fork is safe only in a process whose state asyncrl controls: no thread, thread pool, GPU or user's env.
Anywhere else, workers come from the fork server.
"""

import gc
import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from asyncrl.system.threads import environment, openmp_spin_env, torch_threads

_IMPORTED_TORCH = ContextVar("imported_torch", default=False)


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector for imports, which make no garbage and would spend a tenth of their time in it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # move the new objects straight to the oldest generation, which saves two scans
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()


@contextmanager
def importing_torch() -> Iterator[None]:
    """Import torch. If this is its first import, keep it from starting threads within the context."""
    if "torch" in sys.modules:
        yield
        return
    with without_collections(), environment(openmp_spin_env()):  # read once, on import
        importlib.import_module("torch")
    token = _IMPORTED_TORCH.set(True)
    try:
        with torch_threads(1):
            yield
    finally:
        _IMPORTED_TORCH.reset(token)


def may_fork(built_in_env: bool) -> bool:
    torch = sys.modules["torch"]
    single_threaded = _IMPORTED_TORCH.get() and threading.active_count() == 1
    return sys.platform == "linux" and single_threaded and built_in_env and not torch.cuda.is_available()
