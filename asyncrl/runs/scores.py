"""scores.csv: a row for each evaluation during training."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.atomic import replacing

COLUMNS = (
    *("steps", "episodes", "elapsed", "mean", "median", "stdev", "max", "min", "mean_value", "mean_loss", "updates"),
    *("frames", "eval_episodes", "capped", "distinct", "human_normalized_score"),
)


class ScoresTable:
    """Goes on from the checkpoint at `steps`. Later rows are of a lost future, and go."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        self._rows: list[Mapping[str, Any]] = []
        if path.exists():
            rows = list(csv.DictReader(path.read_text(encoding="utf-8-sig", errors="replace").splitlines()))
            self._rows = [row for row in rows if str(row.get("steps")).isdigit() and int(row["steps"]) <= steps]
            if self._rows != rows:
                self._write()

    def add(self, training: Mapping[str, Any], scores: Mapping[str, Any]) -> None:
        self._rows.append({**scores, "eval_episodes": scores["episodes"], **training})
        self._write()

    def _write(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(self._rows)
        with replacing(self._path) as file:
            file.write(text.getvalue().encode())
