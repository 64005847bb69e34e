"""A report's tables, as rows of plain values. None is an empty cell."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncrl.experiments.reports import atari
from asyncrl.experiments.reports.groups import SeedGroup
from asyncrl.experiments.reports.labels import text
from asyncrl.experiments.reports.reading import SCORE

Row = dict[str, Any]


def final_scores(groups: list[SeedGroup], metric: str) -> list[Row]:
    """A `metric` other than the score gets a further column."""
    rows = []
    for group in groups:
        scores, game = _last(group, "score_mean"), group.runs[0].game
        seconds = _mean(_last(group, "seconds"))
        rows.append(
            {
                "env": group.env_name,
                "group": group.label,
                "runs": len(group.runs),
                "frames": round(_mean(_last(group, "frames")) or 0),
                "minutes": seconds and seconds / 60,
                "score": _mean(scores),
                "stdev": statistics.stdev(scores) if len(scores) > 1 else None,
                "min": min(scores, default=None),
                "max": max(scores, default=None),
                "evaluation": _mean(_last(group, "eval_score_mean")),
                "human_normalized": atari.normalized(game, _mean(scores)),
                "published": atari.published(_algo(group), game),
            }
        )
        if metric != SCORE:
            rows[-1][f"final {metric}"] = _mean([x for run in group.runs for x in run.curve["value"][-1:].tolist()])
    return rows


def over_games(groups: list[SeedGroup]) -> list[Row]:
    """Human-normalised scores over Atari games. The published scores cover those of the same games that have one."""
    by_label: dict[str, list[tuple[SeedGroup, np.ndarray]]] = defaultdict(list)
    for group in groups:
        scores = [atari.normalized(group.runs[0].game, score) for score in _last(group, "score_mean")]
        if scores and None not in scores:
            by_label[group.label_across_envs].append((group, np.array(scores)))
    rows = []
    for label, entries in by_label.items():
        games = [scores for _, scores in entries]
        published = [atari.normalized(g.runs[0].game, atari.published(_algo(g), g.runs[0].game)) for g, _ in entries]
        known = [np.array([score]) for score in published if score is not None]
        row: Row = {"env": "Atari", "group": label, "games": len(games), "runs": sum(map(len, games))}
        five = [[scores for group, scores in entries if group.runs[0].game == game] for game in atari.ATARI_5]
        has_five = all(len(found) == 1 for found in five)
        estimates = {
            "median": atari.estimate(atari.median, games),
            "iqm": atari.estimate(atari.iqm, games),
            "atari5": atari.estimate(atari.atari_5, [x for [x] in five]) if has_five else (None, None),
        }
        for name, (value, interval) in estimates.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), (value, *(interval or (None, None))), strict=True))
        row["published_games"] = len(known) or None
        row["published_median"] = float(atari.median(known)) if known else None
        row["published_iqm"] = float(atari.iqm(known)) if known else None
        rows.append(row)
    return rows


def each_run(groups: list[SeedGroup]) -> list[Row]:
    return [
        {
            "env": group.env_name,
            "group": group.label,
            "seed": text(run.settings["seed"]),
            "frames": run.last["frames"],
            "score": run.last["score_mean"],
            "machine": run.machine,
            "folder": run.path.resolve().name,
        }
        for group in groups
        for run in group.runs
    ]


def curve_points(groups: list[SeedGroup]) -> Iterator[Row]:
    for group in groups:
        for axis in ("frames", "seconds"):
            for point in zip(*(x.tolist() for x in group.band(axis) or ()), strict=True):
                values = dict(zip(("x", "mean", "min", "max", "runs"), point, strict=True))
                yield {"env": group.env_name, "group": group.label, "axis": axis, **values}


def _last(group: SeedGroup, key: str) -> list[float]:
    return [value for run in group.runs if (value := run.last[key]) is not None]


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _algo(group: SeedGroup) -> str:
    return text(group.runs[0].settings["algo"])
