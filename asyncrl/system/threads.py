"""Compute thread settings, and context managers that restore the caller's afterwards."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def openmp_spin_env() -> dict[str, str]:
    """Make idle OpenMP threads spin for about 1 ms, which bridges the gaps in an update but soon frees the core."""
    return {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "30000")}


def worker_thread_env(threads: int) -> dict[str, str]:
    """The variables that size the thread pools of a new process."""
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    return dict.fromkeys(names, str(threads)) | openmp_spin_env()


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
