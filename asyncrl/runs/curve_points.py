"""Spaces the records of a run's metrics by its progress, so that a short run has a learning curve too."""

import math

_POINTS_TO_LIMIT = 100
_GROWTH = 1.04


class CurvePoints:
    """A point is due at each 1% of the limit, and whenever the steps have grown by 4%.

    The second rule is for a run whose end is not known: it has no limit, stops at a score or is interrupted. It gives
    50 points by the 70th trajectory, and only 59 more for each further factor of ten.
    """

    def __init__(self, steps: int = 0) -> None:
        self._steps, self._marks = steps, (-1, -1)

    def take(self, steps: int, fraction_done: float | None) -> bool:
        """Whether a point is due. If so, it counts as taken."""
        if steps <= self._steps:
            return False
        marks = int(math.log(steps, _GROWTH)), int(_POINTS_TO_LIMIT * (fraction_done or 0.0))
        if marks == self._marks:
            return False
        self._steps, self._marks = steps, marks
        return True
