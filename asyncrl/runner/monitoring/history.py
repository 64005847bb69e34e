"""What a live display remembers of a run's earlier metrics."""

from collections import deque

from asyncrl.runner.monitoring.display import Values, duration

_MAX_CURVE_POINTS, _RECENT_POINTS = 2000, 120


class History:
    def __init__(self) -> None:
        self.curve: list[tuple[int, float]] = []
        """Frames and scores, thinned evenly as the run grows."""
        self._stride, self._seen = 1, 0
        self._recent_progress: deque[tuple[float, float]] = deque(maxlen=_RECENT_POINTS)

    def add(self, values: Values) -> None:
        if values["progress"] is not None:
            self._recent_progress.append((values["seconds"], values["progress"]))
        if values["score_mean"] is not None:
            if self._seen % self._stride == 0:
                self.curve.append((values["frames"], values["score_mean"]))
            self._seen += 1
            if len(self.curve) > _MAX_CURVE_POINTS:
                self.curve, self._stride = self.curve[::2], 2 * self._stride

    def timing(self, values: Values) -> str:
        done = "no limit" if values["progress"] is None else f"{values['progress']:.0%}"
        return f"{done}  {duration(values['seconds'])} elapsed  {self._time_left()} left"

    def _time_left(self) -> str:
        if not self._recent_progress or self._recent_progress[-1][1] <= self._recent_progress[0][1]:
            return "-"
        (start, before), (end, done) = self._recent_progress[0], self._recent_progress[-1]
        return duration((1 - done) * (end - start) / (done - before))
