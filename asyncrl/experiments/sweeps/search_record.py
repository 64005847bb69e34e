"""search.json: all that a search has found. A search resumes from it, and `report` shows it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from asyncrl.core.errors import SettingsError
from asyncrl.runs.format import FORMAT_VERSION, check_version, write_json

FILE_NAME = "search.json"
State = Literal["running", "finished", "pruned", "failed"]


@dataclass
class SearchTrial:
    """One point of the space, which has a run for each seed."""

    name: str
    coordinates: dict[str, float]
    values: dict[str, Any]
    state: State = "running"
    curve: list[float | None] = field(default_factory=list)
    """The score at each stage that it has passed, if it had one by then."""
    score: float | None = None
    """A running trial has one while it is repeated on more seeds."""
    seeds: int = 1
    steps: int = 0
    """Of all its runs."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What best.yaml would hold."""

    def merit(self) -> tuple[bool, int, float]:
        """Orders the trials that have a score: finished ones by it, above pruned ones by how far they came."""
        finished = self.state == "finished"
        return finished, 0 if finished else len(self.curve), self.score or 0.0


@dataclass
class SearchRecord:
    definition: dict[str, Any]
    """The sweep file and the flags, without what may change on a resume."""
    trials: list[SearchTrial] = field(default_factory=list)
    importance: dict[str, float] = field(default_factory=dict)
    """Each searched setting's share, with the largest first."""

    def ranked(self) -> list[SearchTrial]:
        """The finished and pruned trials, best first."""
        ended = (trial for trial in self.trials if trial.state in ("finished", "pruned"))
        return sorted(ended, key=SearchTrial.merit, reverse=True)

    def finished(self) -> list[SearchTrial]:
        """Best first."""
        return [trial for trial in self.ranked() if trial.state == "finished"]

    def summary(self) -> str:
        finished, ended = self.finished(), self.ranked()
        text = f"Of {len(self.trials)} trials, {len(finished)} finished and {len(ended) - len(finished)} were pruned."
        if failed := sum(trial.state == "failed" for trial in self.trials):
            text += f" {failed} failed, which the same command tries again."
        if finished and len(ended) > len(finished):
            mean_steps = [fmean(trial.steps / trial.seeds for trial in trials) for trials in (ended, finished)]
            text += f" Pruning saved {1 - mean_steps[0] / mean_steps[1]:.0%} of the trials' steps."
        if repeats := sum(trial.seeds - len(self.definition["seeds"]) for trial in self.trials):
            text += f" Repeating the leaders on new seeds added {repeats} run{'s' * (repeats > 1)}."
        return text

    def write(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **asdict(self)})


def read_search(folder: Path) -> SearchRecord | None:
    if not (path := folder / FILE_NAME).exists():
        return None
    try:
        saved = json.loads(path.read_bytes())
        check_version(saved, path)
        return SearchRecord(saved["definition"], [SearchTrial(**x) for x in saved["trials"]], saved["importance"])
    except SettingsError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SettingsError(f"Cannot read {path}: {error}. Restore it from a copy.") from None
