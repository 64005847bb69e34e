"""Drawing leaves in proportion to their weights, a whole batch at a time."""

import numpy as np

_FAN_OUT = 32  # a million leaves are four levels, and each level costs a few array operations


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        """From the leaves up. Each is [parents, children]."""
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.leaves = self._levels[0].reshape(-1)
        """To read. Write through `set`."""

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, leaves: np.ndarray, weights: np.ndarray | float) -> None:
        """Sums are made afresh from the children, so rounding errors do not pile up."""
        self.leaves[leaves] = weights
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            leaves = leaves // _FAN_OUT
            above.reshape(-1)[leaves] = below[leaves].sum(axis=1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The leaves at which these shares of the total are reached. None has weight 0, unless all do."""
        left, nodes, each = shares * self.total, np.zeros(len(shares), np.int64), np.arange(len(shares))
        for level in reversed(self._levels):
            children = level[nodes]
            sums = children.cumsum(axis=1)
            left = left.clip(0, np.nextafter(sums[:, -1], 0))  # rounding must not lead past the last real child
            child = (sums > left[:, None]).argmax(axis=1)
            left -= sums[each, child] - children[each, child]
            nodes = nodes * _FAN_OUT + child
        return nodes
