"""Whether workers may be forked, which saves each of them seconds of imports and shares the memory that those take.

A fork is safe only in a process whose state is all our own: no thread, no thread pool, no GPU and no user's env.
Anywhere else, workers are spawned.
"""

import gc
import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from asyncrl.system.threads import environment, thread_waiting, torch_threads

_OWN_TORCH = ContextVar("own_torch", default=False)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Import torch. If nobody has yet, keep it from starting threads until the end."""
    if "torch" in sys.modules:
        yield
        return
    collecting = gc.isenabled()
    gc.disable()  # the import makes no garbage, and looking for it is a tenth of the time
    try:
        with environment(thread_waiting()):  # read once, on import
            importlib.import_module("torch")
    finally:
        if collecting:
            gc.enable()
    token = _OWN_TORCH.set(True)
    try:
        with torch_threads(1):
            yield
    finally:
        _OWN_TORCH.reset(token)


def may_fork(built_in_task: bool) -> bool:
    torch = sys.modules["torch"]
    alone = _OWN_TORCH.get() and threading.active_count() == 1
    return sys.platform == "linux" and alone and built_in_task and not torch.cuda.is_available()
