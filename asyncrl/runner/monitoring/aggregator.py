"""The latest metrics of each policy, and of the run as a whole."""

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
        self.update_mode = "eager"
        self._plan = plan
        self._values: dict[int, Values] = {}
        self._arrivals = [deque([(each.progress.seconds, each.progress.frames)]) for each in plan.policies]

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, values: Values) -> None:
        values = dict(values)
        del values["reward_seen"]
        self.update_mode = values.pop("update_mode")
        self.steps_by_rank[policy := values["policy"]] = values.pop("steps_by_rank")
        self._values[policy], arrivals = values, self._arrivals[policy]
        if values["frames"] > arrivals[-1][1]:
            arrivals.append((values["seconds"], values["frames"]))
        while len(arrivals) > 2 and arrivals[1][0] < values["seconds"] - _FPS_WINDOW_SEC:
            arrivals.popleft()

    def of_policy(self, policy: int) -> Values:
        values, arrivals = self._values[policy], self._arrivals[policy]
        (start, first), (end, last) = arrivals[0], arrivals[-1]
        # Frames arrive in bursts, so the rate is measured between arrivals, unless none has come for a whole window.
        if values["seconds"] - end > _FPS_WINDOW_SEC:
            end = values["seconds"]
        fps = (last - first) / (end - start) if end > start else 0.0
        games = self.ratings.of_policy(policy) if self._plan.has_opponents else {}
        return values | self._plan.env_spec.score_metrics(values["score_mean"]) | {"fps": fps} | games

    def per_policy(self) -> list[Values]:
        """The metrics of each policy that has reported."""
        return [self.of_policy(policy) for policy in sorted(self._values)]

    def overall(self) -> Values:
        """The best policy's metrics, with totals over all policies. If there are several, `policies` lists each."""
        each = self.per_policy()
        if len(self._plan.policies) == 1:
            return each[0]
        best = each[0] if self._plan.config.policy_mapping else max(each, key=_score)
        progress = None if best["progress"] is None else min(x["progress"] for x in each)
        totals = {name: sum(x[name] for x in each) for name in _SUMMED}
        return best | totals | {"seconds": max(x["seconds"] for x in each), "progress": progress, "policies": each}


def _score(values: Mapping[str, Any]) -> float:
    return -math.inf if values["score_mean"] is None else values["score_mean"]
