"""PyTorch's process-wide CUDA flags: deterministic kernels, and fp32 without TF32."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from asyncrl.config.settings import Config
from asyncrl.system.threads import environment


def needs_cuda_modes(config: Config) -> bool:
    return config.device.startswith("cuda") and (_is_reproducible(config) or config.precision == "fp32")


@contextmanager
def cuda_modes(config: Config) -> Iterator[None]:
    """Set the flags that the run needs, and restore them on exit."""
    with ExitStack() as stack:
        if _is_reproducible(config):
            stack.enter_context(_deterministic())
        if config.precision == "fp32":
            stack.enter_context(_without_tf32())
        yield


def _is_reproducible(config: Config) -> bool:
    return config.serial_mode or not config.async_rl


@contextmanager
def _deterministic() -> Iterator[None]:
    """An operation with no deterministic form, as a user's encoder may have, gets PyTorch's warning and still runs."""
    previous = torch.get_deterministic_debug_mode()
    with (
        environment({"CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")}),
        _attribute(torch.backends.cudnn, "deterministic", True),
        _attribute(torch.backends.cudnn, "benchmark", False),
        _attribute(torch.utils.deterministic, "fill_uninitialized_memory", False),
    ):
        # use_deterministic_algorithms would import the compiler, which takes seconds.
        torch.set_deterministic_debug_mode(previous or "warn")
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(previous)


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        if hasattr(cudnn, "conv"):  # from PyTorch 2.9, where allow_tf32 cannot be read once a caller has used these
            for backend in (matmul, cudnn.conv, cudnn.rnn):
                stack.enter_context(_attribute(backend, "fp32_precision", "ieee"))
        else:
            for backend in (matmul, cudnn):
                stack.enter_context(_attribute(backend, "allow_tf32", False))
        yield


@contextmanager
def _attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)
