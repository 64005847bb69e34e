"""Independent random streams from one seed."""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def derive_seed(seed: int, purpose: str, *indices: int) -> int:
    """A 31-bit seed. Hashed, so that neighbouring seeds share no streams, as they would with `seed + index`."""
    key = (zlib.crc32(purpose.encode()), *indices)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


_States = tuple[Any, Any, Any]


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators, and restore the caller's states on exit."""
    with PrivateGlobals().in_use():
        seed_globals(seed)
        yield


class PrivateGlobals:
    """A separate state for the global random generators, swapped in for each `in_use` block."""

    def __init__(self) -> None:
        self._states: _States | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        caller_states = _get_states()
        if self._states:
            _set_states(self._states)
        try:
            yield
        finally:
            self._states = _get_states()
            _set_states(caller_states)


def _get_states() -> _States:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None


def _set_states(states: _States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    if states[2] is not None:
        sys.modules["torch"].set_rng_state(states[2])
