"""Groups runs that differ only in their seed, and aggregates their learning curves."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asyncrl.config.env_settings import EnvSettings, EvalSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.settings import LIMITS, RunSettings, SampleFactorySettings
from asyncrl.experiments.reports.reading import RunData

_POINTS = 200
_PROTOCOL = [name for name in settings_of(EnvSettings) if name.startswith("atari_")]
_IGNORED_FOR_GROUPING = {
    *settings_of(RunSettings),
    *settings_of(EvalSettings),
    *settings_of(SampleFactorySettings),
    "info_keys",
}
_IGNORED_FOR_GROUPING -= {"algo", "algo_kwargs", "env_kwargs", "preset", "init_from"}
_IGNORED_FOR_GROUPING |= {"num_envs_per_worker", "save_replay_every_sec"}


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

    def band(self, axis: str) -> Band | None:
        """The mean and the range, at each point, of the runs that have a score there."""
        curves = [(run.curve[axis], run.curve["score"]) for run in self.runs if len(run.curve[axis])]
        if not curves:
            return None
        ends = [x[[0, -1]] for x, _ in curves]
        grid = np.unique(np.concatenate([np.linspace(np.min(ends), np.max(ends), _POINTS), *ends]))
        scores = np.array([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])
        counts = np.isfinite(scores).sum(0)
        # Seeds begin and end a little apart, and the mean would jump where only one remains.
        kept = counts == len(curves) if self._ends_together(axis) and (counts == len(curves)).any() else counts > 0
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

    def _ends_together(self, axis: str) -> bool:
        ends = [run.curve[axis][-1] for run in self.runs if len(run.curve[axis])]
        return bool(min(ends) >= 0.8 * max(ends))


def make_groups(runs: list[RunData]) -> list[SeedGroup]:
    """Runs form a group if they have the same env and variant, and agree on every setting that any was given."""
    by_variant: dict[Any, list[RunData]] = defaultdict(list)
    for run in runs:
        by_variant[run.settings["variant"] and str(run.settings["variant"])].append(run)
    grouped: dict[tuple[str, str], list[RunData]] = defaultdict(list)
    for variant, variant_runs in by_variant.items():
        names = _distinguishing_settings(variant_runs)
        for run in variant_runs:
            words = [f"{name}={text(run.settings[name])}" for name in names if name != "algo"]
            first = [variant] if variant else []
            if "algo" in names or not (variant or words):
                first.append(text(run.settings["algo"]))
            grouped[run.env_name, ", ".join([*first, *words])].append(run)
    return [SeedGroup(*key, seeds) for key, seeds in sorted(grouped.items(), key=lambda item: item[0])]


def mixed_protocols(groups: list[SeedGroup]) -> Iterator[str]:
    for env_name in dict.fromkeys(group.env_name for group in groups):
        env_groups = [group for group in groups if group.env_name == env_name]
        if mixed := [key for key in _PROTOCOL if len({tuple(_values(group.runs, key)) for group in env_groups}) > 1]:
            yield f"The groups on {env_name} differ in {', '.join(mixed)}, so their scores may not compare."


def text(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:.12g}" if isinstance(value, float) else json.dumps(value)


def _values(runs: list[RunData], name: str) -> list[str]:
    return sorted({text(run.settings[name]) for run in runs})


def _distinguishing_settings(runs: list[RunData]) -> list[str]:
    """The given settings that differ within an env. A setting that only follows the algorithm does not count."""
    given, names = frozenset().union(*(run.given for run in runs)) - _IGNORED_FOR_GROUPING, []
    for name in (name for name in runs[0].settings if name in given or name == "algo"):
        seen: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for run in runs:
            within = (run.env_name,) if name == "algo" else (run.env_name, text(run.settings["algo"]))
            seen[within].add(json.dumps(run.settings[name], sort_keys=True))
        if any(len(values) > 1 for values in seen.values()) or (name == "algo" and len(_values(runs, name)) > 1):
            names.append(name)
    return names
