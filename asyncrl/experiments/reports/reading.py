"""Finds runs and reads their settings and metrics. Opens no checkpoint and executes none of a run's code."""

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
from asyncrl.core.errors import SettingsError
from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.metrics import read_metrics

logger = logging.getLogger(__name__)

_LINES_READ = 400


@dataclass(frozen=True)
class RunData:
    path: Path
    settings: dict[str, Any]
    given: frozenset[str]
    """The settings that the user chose."""
    game: str | None
    curve: dict[str, np.ndarray]
    """`frames`, `seconds` and `score`, from the first score on."""
    last: dict[str, float | None]
    machine: str

    @property
    def env_name(self) -> str:
        name = str(self.settings["env"])
        return f"atari_{self.game}" if self.game and not name.endswith("_flicker") else name


def read_runs(roots: list[Path]) -> list[RunData]:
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
            runs.append(_read(RunFolder(path)))
        except (SettingsError, OSError, TypeError) as error:
            logger.warning(f"Left out {path}: {error}")
    if not runs:
        raise SettingsError("None of these runs has metrics that can be read. Wait until they have trained a little.")
    return runs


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


def _read(folder: RunFolder) -> RunData:
    record = folder.read_record()
    lines = read_metrics(folder.metrics, _LINES_READ, folder.leader() if record.get("num_policies", 1) > 1 else None)
    if not lines:
        raise SettingsError("it has no metrics yet.")
    base_values = json.loads(json.dumps({name: None if x is AUTO else x for name, x in defaults(Config).items()}))
    settings = {name: record.get(name, value) for name, value in base_values.items()}
    table = np.array([[_finite(x.get(key)) for key in ("frames", "seconds", "score_mean")] for x in lines], float)
    curve = dict(zip(("frames", "seconds", "score"), table[np.isfinite(table).all(1)].T, strict=True))
    last = {
        key: _finite(lines[-1].get(key)) for key in ("frames", "seconds", "score_mean", "eval_score_mean", "progress")
    }
    protocol = named_protocol(str(record["env"]))
    given = frozenset(record.keys() & settings.keys() - set(record["auto"]))
    return RunData(folder.path, settings, given, protocol.game if protocol else None, curve, last, _machine(folder))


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
