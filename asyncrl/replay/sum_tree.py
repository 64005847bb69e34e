"""A sum tree, which samples a batch of leaves in proportion to their weights."""

import numpy as np

_FAN_OUT = 32  # a million leaves are four levels, and each level costs a few array operations


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        """The levels, from the leaves up. Each is [parents, children]."""
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.leaves = self._levels[0].reshape(-1)
        """Read-only. Write through `set`."""

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, leaves: np.ndarray, weights: np.ndarray | float) -> None:
        """Set the leaves' weights. Sums are recomputed from the children, so rounding errors do not accumulate."""
        self.leaves[leaves] = weights
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            leaves = leaves // _FAN_OUT
            above.reshape(-1)[leaves] = below[leaves].sum(axis=1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves at which the cumulative sum reaches these fractions of the total.

        No returned leaf has weight 0, unless all do.
        """
        remaining = fractions * self.total
        nodes, batch_index = np.zeros(len(fractions), np.int64), np.arange(len(fractions))
        for level in reversed(self._levels):
            children = level[nodes]
            sums = children.cumsum(axis=1)
            # Rounding must not lead past the last real child.
            remaining = remaining.clip(0, np.nextafter(sums[:, -1], 0))
            child = (sums > remaining[:, None]).argmax(axis=1)
            remaining -= sums[batch_index, child] - children[batch_index, child]
            nodes = nodes * _FAN_OUT + child
        return nodes
