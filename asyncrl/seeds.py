"""Independent random streams from one seed."""

import zlib

import numpy as np


def derive_seed(seed: int, purpose: str, *indices: int) -> int:
    """A 31-bit seed. It is a hash, so neighbouring seeds share no streams, as they would with `seed + index`."""
    key = (zlib.crc32(purpose.encode()), *indices)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)
