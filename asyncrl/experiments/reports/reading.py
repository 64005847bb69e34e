"""Finds runs and reads their settings and metrics. Opens no checkpoint and executes none of a run's code."""

import difflib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError, listed
from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.metrics import read_metrics

logger = logging.getLogger(__name__)

SCORE = "score_mean"
_LINES_READ, _MAX_SUGGESTIONS = 400, 4

Curve = dict[str, np.ndarray]
"""`frames`, `seconds` and `value`, of the records that have a value."""


@dataclass(frozen=True)
class RunData:
    path: Path
    settings: dict[str, Any]
    given: frozenset[str]
    """The settings that the user chose."""
    game: str | None
    curve: Curve
    """Of the metric that is plotted."""
    early_curve: Curve
    """The running return from before the first episode ended, if that is in the metric's units."""
    metric_names: frozenset[str]
    last: dict[str, float | None]
    machine: str

    @property
    def env_name(self) -> str:
        name = str(self.settings["env"])
        return f"atari_{self.game}" if self.game and not name.endswith("_flicker") else name


def read_runs(roots: list[Path], metric: str = SCORE) -> list[RunData]:
    paths: dict[Path, Path] = {}
    discarded: list[Path] = []
    for root in roots:
        if not root.is_dir():
            raise SettingsError(f"There is no folder {root}. Name runs, or folders that hold them.")
        before = len(discarded)
        if not (found := list(_folders(root, discarded.append))) and len(discarded) == before:
            raise SettingsError(f"There is no run in {root}. A run is a folder with config.json and metrics.jsonl.")
        paths |= {path.resolve(): path for path in found}
    for path in dict.fromkeys(discarded):
        if path.resolve() not in paths:
            logger.warning(f"Left out {path}: --restart_behavior restart replaced it. Name its folder to include it.")
    runs = []
    for path in paths.values():
        try:
            runs.append(_read(RunFolder(path), metric))
        except (SettingsError, OSError, TypeError) as error:
            logger.warning(f"Left out {path}: {error}")
    if not runs:
        raise SettingsError("None of these runs has metrics that can be read. Wait until they have trained a little.")
    _check_metric(metric, runs)
    return runs


def _check_metric(metric: str, runs: list[RunData]) -> None:
    if metric == SCORE:  # a run without a score still has its place in the tables
        return
    known = sorted(frozenset().union(*(run.metric_names for run in runs)))
    if metric not in known:
        word = metric.lower()
        containing = sorted((name for name in known if word and word in name.lower()), key=len)
        near = [*dict.fromkeys(containing + difflib.get_close_matches(word, known, cutoff=0.7))][:_MAX_SUGGESTIONS]
        hint = f"Did you mean {listed(near, 'or')}?" if near else f"They have {listed(known)}."
        raise SettingsError(f"These runs have no metric {metric!r}. {hint}")
    empty = [run for run in runs if not (len(run.curve["value"]) or len(run.early_curve["value"]))]
    if len(empty) == len(runs):
        raise SettingsError(f"{metric} is null throughout these runs, so there is nothing to plot. Change --metric.")
    if empty:
        logger.warning(f"{len(empty)} of {len(runs)} runs have no {metric}, such as {empty[0].path}.")


def _folders(root: Path, on_discarded: Callable[[Path], None]) -> Iterator[Path]:
    for name, subfolders, files in os.walk(root):
        folder = Path(name)
        subfolders.sort()
        if folder != root and _was_moved_aside(folder):
            on_discarded(folder)
        elif {"config.json", "metrics.jsonl"} <= set(files):
            yield folder


def _was_moved_aside(folder: Path) -> bool:
    """A restart moves the run x to x_old1, where its config.json still names x. A run named x_old1 does not count."""
    if not (name := re.fullmatch(r"(.+)_old\d+", folder.name)):
        return False
    try:
        return Path(RunFolder(folder).read_record()["experiment"]).name == name[1]
    except (SettingsError, OSError, KeyError, TypeError):
        return False


def _read(folder: RunFolder, metric: str) -> RunData:
    record = folder.read_record()
    lines = read_metrics(folder.metrics, _LINES_READ, folder.leader() if record.get("num_policies", 1) > 1 else None)
    if not lines:
        raise SettingsError("it has no metrics yet.")
    base_values = json.loads(json.dumps({name: None if x is AUTO else x for name, x in defaults(Config).items()}))
    settings = {name: record.get(name, value) for name, value in base_values.items()}
    early_lines = lines if metric == "return_mean" or (metric == SCORE and _return_is_score(lines, settings)) else []
    curves = _curve(lines, metric), _curve(early_lines, "running_return_mean")
    names = frozenset(name for line in lines for name in line)
    last = {
        key: _finite(lines[-1].get(key)) for key in ("frames", "seconds", "score_mean", "eval_score_mean", "progress")
    }
    protocol = named_protocol(str(record["env"]))
    settings["format_version"] = record["format_version"]  # each format's release has defaults of its own
    given = frozenset(record.keys() & settings.keys() - set(record["auto"]))
    return RunData(
        folder.path, settings, given, protocol.game if protocol else None, *curves, names, last, _machine(folder)
    )


def _curve(lines: list[dict[str, Any]], metric: str) -> Curve:
    rows = [[_finite(line.get(key)) for key in ("frames", "seconds", metric)] for line in lines]
    table = np.array(rows, float).reshape(-1, 3)
    return dict(zip(("frames", "seconds", "value"), table[np.isfinite(table).all(1)].T, strict=True))


def _return_is_score(lines: list[dict[str, Any]], settings: dict[str, Any]) -> bool:
    """Whether no scaling, clipping or shaping is known to set the two apart."""
    pairs = ((_finite(line.get(SCORE)), _finite(line.get("return_mean"))) for line in lines)
    known = [(score, total) for score, total in pairs if score is not None and total is not None]
    return settings["reward_scale"] == 1 and all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-6) for pair in known)


def _finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _machine(folder: RunFolder) -> str:
    try:
        summary = json.loads(folder.summary.read_bytes())
        h, versions = summary["hardware"], summary["versions"]
        parts = (
            h["cpu"],
            "1 core" if h["cores"] == 1 else f"{h['cores']} cores",
            h["gpu"],
            *(f"{x} {versions[x]}" for x in ("asyncrl", "torch")),
        )
        return ", ".join(filter(None, parts))
    except (OSError, ValueError, KeyError, TypeError):
        return ""
