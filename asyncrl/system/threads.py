"""Setting up compute threads, and leaving the caller's process as it was."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def thread_waiting() -> dict[str, str]:
    """An idle thread spins for about a millisecond. That bridges the gaps in an update, and soon frees its core."""
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "30000")}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
