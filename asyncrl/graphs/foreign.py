"""Calls that torch's dispatcher does not see, and that a recording must therefore be told about."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

Bind = Callable[..., Callable[[], object]]
"""Takes a kernel's tensors, the written ones first, and returns a call that runs it on their memory."""
Collective = Callable[[Tensor], object]
"""Changes a tensor in place, together with other processes."""


class Handler:
    """Makes the calls. Recording and capturing override this."""

    def kernel(self, bind: Bind, written: Sequence[Tensor | None], read: Sequence[Tensor | None]) -> None:
        bind(*written, *read)()

    def collective(self, function: Collective, x: Tensor) -> None:
        function(x)


_DIRECT = Handler()
_HANDLER = ContextVar("handler", default=_DIRECT)


def call_kernel(bind: Bind, written: Sequence[Tensor | None], read: Sequence[Tensor | None]) -> None:
    """Run a C kernel on CPU tensors."""
    _HANDLER.get().kernel(bind, written, read)


def call_collective(function: Collective, x: Tensor) -> None:
    """Run a collective. A graph pauses for it, so each rank makes the same calls whether or not it captures."""
    _HANDLER.get().collective(function, x)


def is_recording() -> bool:
    """Whether code must avoid shortcuts that depend on a tensor's value."""
    return _HANDLER.get() is not _DIRECT


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    token = _HANDLER.set(handler)
    try:
        yield
    finally:
        _HANDLER.reset(token)
