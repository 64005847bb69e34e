"""torch's global defaults, which a user's env may have changed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def float32_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    if before == torch.float32:
        yield
        return
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def training_defaults() -> Iterator[None]:
    with float32_default(), torch.enable_grad():
        yield
