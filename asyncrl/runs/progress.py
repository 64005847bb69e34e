"""How far a run has come, counted across resumes."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from asyncrl.config.settings import Config

_WINDOW = 100
_TOTALS = ("steps", "frames", "episodes", "seconds", "trained_steps", "skipped_updates")


def run_limit_reached(reached: Sequence[str | None]) -> str | None:
    """The limit that ends a run, given each policy's: `stop_at_score` by any policy, or any limit by all of them."""
    return "stop_at_score" if "stop_at_score" in reached else reached[0] if all(reached) else None


class Progress:
    def __init__(self, settings: Config, frame_skip: int) -> None:
        self._settings, self._frame_skip = settings, frame_skip
        self.steps = self.frames = self.episodes = self.trained_steps = self.skipped_updates = 0
        self.seconds = 0.0
        names = "score", "return", "length", *(f"info/{key}" for key in settings.info_keys)
        self._recent: dict[str, deque[float]] = {name: deque(maxlen=_WINDOW) for name in names}
        self._score: float | None = None
        self._best: list[float] | None = None
        self._steps_of_other_ranks: list[int] = []

    @property
    def score(self) -> float | None:
        return self._score

    @property
    def steps_by_rank(self) -> list[int]:
        return [self.steps - sum(self._steps_of_other_ranks), *self._steps_of_other_ranks]

    def fresh(self) -> "Progress":
        return Progress(self._settings, self._frame_skip)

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

    def sync_vector(self) -> list[float]:
        """Flatten to a fixed-length list, with the steps first, to send to the other ranks."""
        windows = (
            x for window in self._recent.values() for x in (len(window), *window, *[0] * (_WINDOW - len(window)))
        )
        return [self.steps, self.episodes, self.seconds, *windows]

    def add_sync_vector(self, numbers: np.ndarray, rank: int) -> None:
        """Add the `sync_vector` of one rank. Only rank 0's seconds are counted."""
        steps, episodes = int(numbers[0]), int(numbers[1])
        self.steps, self.frames = self.steps + steps, self.frames + steps * self._frame_skip
        if rank:
            self._steps_of_other_ranks += [0] * (rank - len(self._steps_of_other_ranks))
            self._steps_of_other_ranks[rank - 1] += steps
        else:
            self.seconds += float(numbers[2])
        if episodes:
            self.episodes += episodes
            for window, received in zip(self._recent.values(), numbers[3:].reshape(-1, _WINDOW + 1), strict=True):
                window.extend(received[1 : 1 + int(received[0])].tolist())
            self._score = fmean(self._recent["score"])

    def load_recent_episodes(self, state: Mapping[str, Any]) -> None:
        """Replace the recent episodes with those of a saved policy whose weights have been loaded."""
        self._recent = {name: deque(state["recent"].get(name, ()), maxlen=_WINDOW) for name in self._recent}
        self._score = fmean(self._recent["score"]) if self._recent["score"] else None

    def reached(self) -> str | None:
        """The name of a limit that has been reached."""
        target = self._settings.stop_at_score
        if target is not None and self._score is not None and self._num_scores() >= _WINDOW and self._score >= target:
            return "stop_at_score"
        return next((name for name, fraction in self._fractions().items() if fraction >= 1), None)

    def fraction_done(self) -> float | None:
        """The completed fraction of the nearest limit on time or data, or None if there is no such limit."""
        fractions = self._fractions().values()
        return min(max(fractions), 1.0) if fractions else None

    def claim_best(self, save: Callable[[], None], evaluated: float | None = None) -> bool:
        """Call `save` if an evaluation's score, or else training's, is the best so far, and return whether it was.

        A mean of more episodes beats a lucky one of a few, and any evaluation beats them all.
        """
        if evaluated is not None:
            sort_key = [_WINDOW + 1, evaluated]
        elif self._score is not None:
            sort_key = [self._num_scores(), self._score]
        else:
            return False
        if self._best is not None and sort_key <= self._best:
            return False
        before, self._best = self._best, sort_key
        try:
            save()
        except BaseException:
            self._best = before
            raise
        return True

    def forget_scores(self) -> None:
        """Clear the recent and best scores, for a run that continues on another task."""
        self.load_recent_episodes({"recent": {}})
        self.forget_best()

    def forget_best(self) -> None:
        self._best = None

    def merge_best(self, state: Mapping[str, Any]) -> None:
        self._best = max(filter(None, (self._best, state["best"])), default=None)

    def values(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _TOTALS},
            **{name if "/" in name else f"{name}_mean": fmean(x) if x else None for name, x in self._recent.items()},
            "progress": self.fraction_done(),
        }

    def state_dict(self) -> dict[str, Any]:
        recent = {name: list(window) for name, window in self._recent.items()}
        return {
            **{name: getattr(self, name) for name in (*_TOTALS, "steps_by_rank")},
            "recent": recent,
            "best": self._best,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _TOTALS:
            setattr(self, name, state[name])
        self.load_recent_episodes(state)
        self._best, self._steps_of_other_ranks = state["best"], list(state.get("steps_by_rank", ())[1:])

    def _num_scores(self) -> int:
        return len(self._recent["score"])

    def _fractions(self) -> dict[str, float]:
        s = self._settings
        limits = {
            "train_for_seconds": (self.seconds, s.train_for_seconds),
            "train_for_steps": (self.steps, s.train_for_steps),
            "train_for_frames": (self.frames, s.train_for_frames),
        }
        return {name: done / limit for name, (done, limit) in limits.items() if limit is not None}
