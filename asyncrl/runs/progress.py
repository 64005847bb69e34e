"""How far a run has come, counted across resumes."""

from collections import deque
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from asyncrl.config.settings import Config

_WINDOW = 100
_TOTALS = ("steps", "frames", "episodes", "seconds", "trained_steps", "skipped_updates")


class Progress:
    def __init__(self, settings: Config, frame_skip: int) -> None:
        self._settings, self._frame_skip = settings, frame_skip
        self.steps = self.frames = self.episodes = self.trained_steps = self.skipped_updates = 0
        self.seconds = 0.0
        names = "score", "return", "length", *(f"info/{key}" for key in settings.info_keys)
        self._recent: dict[str, deque[float]] = {name: deque(maxlen=_WINDOW) for name in names}
        self._score: float | None = None
        self._best: list[float] | None = None

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        steps = int(np.count_nonzero(trajectory["valid"][:-1]))
        self.steps += steps
        self.frames += steps * self._frame_skip
        ended = trajectory["episode_length"][:-1] > 0
        if count := int(np.count_nonzero(ended)):
            self.episodes += count
            for name, window in self._recent.items():
                totals = trajectory[f"episode_{name}"][:-1][ended]
                window.extend(totals[np.isfinite(totals)][-_WINDOW:].tolist())
            self._score = fmean(self._recent["score"])

    def reached(self) -> str | None:
        """The name of a limit that has been reached."""
        target = self._settings.stop_at_score
        if target is not None and self._score is not None and self.episodes >= _WINDOW and self._score >= target:
            return "stop_at_score"
        return next((name for name, fraction in self._fractions().items() if fraction >= 1), None)

    def fraction_done(self) -> float | None:
        """The share done of the nearest limit on time or data. None if there is no such limit."""
        fractions = self._fractions().values()
        return min(max(fractions), 1.0) if fractions else None

    def claim_best(self, save: Callable[[], None], evaluated: float | None = None) -> bool:
        """Call `save` if an evaluation's score, or else training's, is the best so far, and say whether it was.

        A mean of more episodes beats a lucky one of a few, and any evaluation beats them all.
        """
        if evaluated is not None:
            rank = [_WINDOW + 1, evaluated]
        elif self._score is not None:
            rank = [min(self.episodes, _WINDOW), self._score]
        else:
            return False
        if self._best is not None and rank <= self._best:
            return False
        before, self._best = self._best, rank
        try:
            save()
        except BaseException:
            self._best = before
            raise
        return True

    def keep_best_of(self, state: Mapping[str, Any]) -> None:
        self._best = max(filter(None, (self._best, state["best"])), default=None)

    def values(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _TOTALS},
            **{name if "/" in name else f"{name}_mean": fmean(x) if x else None for name, x in self._recent.items()},
            "progress": self.fraction_done(),
        }

    def state_dict(self) -> dict[str, Any]:
        recent = {name: list(window) for name, window in self._recent.items()}
        return {**{name: getattr(self, name) for name in _TOTALS}, "recent": recent, "best": self._best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _TOTALS:
            setattr(self, name, state[name])
        self._recent = {name: deque(state["recent"].get(name, ()), maxlen=_WINDOW) for name in self._recent}
        self._score = fmean(self._recent["score"]) if self.episodes else None
        self._best = state["best"]

    def _fractions(self) -> dict[str, float]:
        s = self._settings
        limits = {
            "train_for_seconds": (self.seconds, s.train_for_seconds),
            "train_for_steps": (self.steps, s.train_for_steps),
            "train_for_frames": (self.frames, s.train_for_frames),
        }
        return {name: done / limit for name, (done, limit) in limits.items() if limit is not None}
