"""Groups runs that differ only in their seed, and aggregates their learning curves."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from asyncrl.config.env_settings import EnvSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.settings import LIMITS
from asyncrl.experiments.reports.labels import label_runs, text
from asyncrl.experiments.reports.reading import RunData

_POINTS = 200
_PROTOCOL = [name for name in settings_of(EnvSettings) if name.startswith("atari_")]


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: np.ndarray


@dataclass(frozen=True)
class SeedGroup:
    env_name: str
    label: str
    runs: list[RunData]
    label_across_envs: str
    """Also has the settings that differ only within another env, so that it identifies the group among all envs."""

    def band(self, axis: str, early: bool = False) -> Band | None:
        """The mean and the range, at each point, of the runs that have a value there. `early` is for `early_curve`."""
        each = (run.early_curve if early else run.curve for run in self.runs)
        curves = [(curve[axis], curve["value"]) for curve in each if len(curve[axis])]
        if not curves:
            return None
        ends = [x[[0, -1]] for x, _ in curves]
        grid = np.unique(np.concatenate([np.linspace(np.min(ends), np.max(ends), _POINTS), *ends]))
        scores = np.array([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])
        counts = np.isfinite(scores).sum(0)
        # Seeds begin and end a little apart, and the mean would jump where only one remains.
        end_together = min(end for _, end in ends) >= 0.8 * np.max(ends)
        kept = counts == len(curves) if end_together and (counts == len(curves)).any() else counts > 0
        scores = scores[:, kept]
        return Band(grid[kept], np.nanmean(scores, 0), np.nanmin(scores, 0), np.nanmax(scores, 0), counts[kept])

    def warnings(self) -> Iterator[str]:
        name, runs = f"{self.env_name}, {self.label}", self.runs
        for what, names in (("protocols", _PROTOCOL), ("budgets", LIMITS)):
            if mixed := [f"{key} is {' or '.join(values)}" for key in names if len(values := _values(runs, key)) > 1]:
                yield f"{name} mixes {what}: {'; '.join(mixed)}."
        limited = [run for run in runs if run.settings["stop_at_score"] is None and run.last["progress"] is not None]
        if short := sum((run.last["progress"] or 0) < 1 for run in limited):
            yield f"{name}: {short} of {len(runs)} runs stopped short of the budget, or are still training."
        if len(_values(runs, "seed")) < len(runs):
            yield f"{name} has the same seed more than once."


def make_groups(runs: list[RunData]) -> list[SeedGroup]:
    """Runs form a group if they have the same env and the same label within it."""
    across_envs = label_runs(runs)
    grouped: dict[tuple[str, str], list[RunData]] = defaultdict(list)
    for env_name in {run.env_name for run in runs}:
        env_runs = [run for run in runs if run.env_name == env_name]
        labels = label_runs(env_runs)
        for run in env_runs:
            grouped[env_name, labels[run.path]].append(run)
    return [SeedGroup(*key, grouped[key], across_envs[grouped[key][0].path]) for key in sorted(grouped)]


def mixed_protocols(groups: list[SeedGroup]) -> Iterator[str]:
    for env_name in dict.fromkeys(group.env_name for group in groups):
        env_groups = [group for group in groups if group.env_name == env_name]
        if mixed := [key for key in _PROTOCOL if len({tuple(_values(group.runs, key)) for group in env_groups}) > 1]:
            yield f"The groups on {env_name} differ in {', '.join(mixed)}, so their scores may not compare."


def _values(runs: list[RunData], name: str) -> list[str]:
    return sorted({text(run.settings[name]) for run in runs})
