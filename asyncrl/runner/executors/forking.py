"""Whether workers may be forked, which saves each of them seconds of imports and shares the memory that those take.

A fork is safe only in a process whose state asyncrl controls: no thread, thread pool, GPU or user's env.
Anywhere else, workers are spawned.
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
def importing_torch() -> Iterator[None]:
    """Import torch. If this is its first import, keep it from starting threads within the context."""
    if "torch" in sys.modules:
        yield
        return
    collecting = gc.isenabled()
    gc.disable()  # the import makes no garbage, and collections would take a tenth of its time
    try:
        with environment(openmp_spin_env()):  # read once, on import
            importlib.import_module("torch")
    finally:
        if collecting:
            gc.enable()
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
