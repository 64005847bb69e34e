"""The latest figures of each policy, and of the run as a whole."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from asyncrl.runner.plan import Plan
from asyncrl.runs.ratings import Ratings

Values = dict[str, Any]
_FPS_WINDOW_SEC = 10.0
_SUMMED = ("steps", "frames", "episodes", "updates", "trained_steps", "skipped_updates", "fps")


class MetricsAggregator:
    def __init__(self, plan: Plan, ratings: Ratings) -> None:
        self.ratings = ratings
        self.steps_by_rank: dict[int, list[int]] = {}
        self._plan = plan
        self._values: dict[int, Values] = {}
        self._arrivals = [deque([(own.progress.seconds, own.progress.frames)]) for own in plan.policies]

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, values: Values) -> None:
        values = dict(values)
        self.steps_by_rank[policy := values["policy"]] = values.pop("steps_by_rank")
        self._values[policy], arrivals = values, self._arrivals[policy]
        if values["frames"] > arrivals[-1][1]:
            arrivals.append((values["seconds"], values["frames"]))
        while len(arrivals) > 2 and arrivals[1][0] < values["seconds"] - _FPS_WINDOW_SEC:
            arrivals.popleft()

    def of(self, policy: int) -> Values:
        values, arrivals = self._values[policy], self._arrivals[policy]
        (start, first), (end, last) = arrivals[0], arrivals[-1]
        # Frames come in lumps, so the rate is taken between arrivals, unless they have dried up.
        if values["seconds"] - end > _FPS_WINDOW_SEC:
            end = values["seconds"]
        fps = (last - first) / (end - start) if end > start else 0.0
        games = self.ratings.of_policy(policy) if self._plan.has_rivals else {}
        return values | self._plan.env_spec.score_facts(values["score_mean"]) | {"fps": fps} | games

    def of_each(self) -> list[Values]:
        """Of those that have reported."""
        return [self.of(policy) for policy in sorted(self._values)]

    def overall(self) -> Values:
        """The leader's figures with everyone's totals, and each one's own under `policies` if there are several."""
        each = self.of_each()
        if len(self._plan.policies) == 1:
            return each[0]
        leader = each[0] if self._plan.config.policy_mapping else max(each, key=_strength)
        progress = None if leader["progress"] is None else min(x["progress"] for x in each)
        totals = {name: sum(x[name] for x in each) for name in _SUMMED}
        return leader | totals | {"seconds": max(x["seconds"] for x in each), "progress": progress, "policies": each}


def _strength(values: Mapping[str, Any]) -> float:
    return -math.inf if values["score_mean"] is None else values["score_mean"]
