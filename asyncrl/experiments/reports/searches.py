"""What a report shows of a search: its best trials, and which settings mattered."""

import json
from dataclasses import dataclass
from pathlib import Path

from asyncrl.experiments.reports.groups import SeedGroup
from asyncrl.experiments.reports.tables import Row
from asyncrl.experiments.sweeps.search_record import SearchRecord, read_search

_TRIALS_LISTED, _TRIALS_PLOTTED = 20, 5


@dataclass(frozen=True)
class SearchResults:
    folder: Path
    record: SearchRecord

    def best_trials(self) -> list[Row]:
        return [
            {
                "trial": trial.name,
                "state": trial.state,
                "seeds": trial.seeds,
                "steps": trial.steps,
                "score": trial.score,
            }
            | {f"{name}=": x if isinstance(x, str) else json.dumps(x) for name, x in trial.values.items()}
            for trial in self.record.ranked()[:_TRIALS_LISTED]
        ]

    def is_among(self, group: SeedGroup, names: list[str]) -> bool:
        return all(run.path.parent == self.folder and run.settings["variant"] in names for run in group.runs)


def find_searches(groups: list[SeedGroup], roots: list[Path]) -> list[SearchResults]:
    """Those that the user named, or that lie in a folder that the user named."""
    folders = dict.fromkeys(run.path.parent for group in groups for run in group.runs if run.path not in roots)
    return [SearchResults(x, record) for x in folders if (record := read_search(x))]


def without_pruned(groups: list[SeedGroup], searches: list[SearchResults]) -> list[SeedGroup]:
    for search in searches:
        pruned = [trial.name for trial in search.record.trials if trial.state == "pruned"]
        groups = [group for group in groups if not search.is_among(group, pruned)]
    return groups


def only_best(groups: list[SeedGroup], searches: list[SearchResults]) -> list[SeedGroup]:
    """Of each search that has finished trials, keep the few best, so that their curves can be told apart."""
    for search in searches:
        if best := search.record.finished()[:_TRIALS_PLOTTED]:
            others = [trial.name for trial in search.record.trials if trial not in best]
            groups = [group for group in groups if not search.is_among(group, others)] or groups
    return groups
