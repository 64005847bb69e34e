"""Replay statistics: how often each item is sampled before eviction, and its age when sampled."""

import numpy as np

_BINS = ("0", "1", "2-3", "4-7", "8-15", "16-31", "32-63", "64-127", "128+")
_LOWER_EDGES = 2 ** np.arange(len(_BINS) - 1)


class Usage:
    """Ages are in steps collected since the item was inserted."""

    def __init__(self, leaves: int) -> None:
        self.uses = np.zeros(leaves, np.int32)
        self.inserted_at = np.zeros(leaves, np.uint32)  # ages stay correct when the counter wraps around
        self.histogram = np.zeros(len(_BINS), np.int64)
        self._age: float | None = None

    def insert(self, leaves: np.ndarray, now: int) -> None:
        self.uses[leaves], self.inserted_at[leaves] = 0, now % 2**32

    def evict(self, leaves: np.ndarray) -> None:
        self.histogram += np.bincount(_LOWER_EDGES.searchsorted(self.uses[leaves], "right"), minlength=len(_BINS))

    def sample(self, leaves: np.ndarray, now: int) -> None:
        np.add.at(self.uses, leaves, 1)
        age = float((np.uint32(now % 2**32) - self.inserted_at[leaves]).mean())
        self._age = age if self._age is None else self._age + 0.05 * (age - self._age)

    def metrics(self, held: np.ndarray) -> dict[str, float | None]:
        evicted, count = int(self.histogram.sum()), int(np.count_nonzero(held))
        return {
            "replay_age_mean": self._age,
            "replay_never_sampled": int(self.histogram[0]) / evicted if evicted else None,
            "replay_not_yet_sampled": int(np.count_nonzero(held & (self.uses == 0))) / count if count else None,
            **{f"replay_uses/{name}": int(count) for name, count in zip(_BINS, self.histogram, strict=True)},
        }
