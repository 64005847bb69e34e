"""What is checked before a search starts or resumes, and the point at which it starts."""

import json
import logging
from pathlib import Path

from asyncrl.config.fields import settings_of
from asyncrl.config.plain_values import comparable
from asyncrl.config.settings import LIMITS, MachineSettings
from asyncrl.core import log
from asyncrl.core.errors import RunError, SettingsError, refuse
from asyncrl.experiments.sweeps.grid import SearchSpace, Trial
from asyncrl.experiments.sweeps.planning import CheckedTrial, SweepResources, check_each, check_unused_settings
from asyncrl.experiments.sweeps.search_record import SearchRecord, read_search

logger = logging.getLogger(__name__)

_EXAMPLE = "every trial"
_SAME_IN_ALL = ("env", "seed", "eval_every_steps", *LIMITS)


def check_space(space: SearchSpace, folder: Path, resources: SweepResources) -> list[CheckedTrial]:
    """Plan runs that between them have every choice and both ends of every range. Returns the valid ones."""
    count = max(len(each.extremes()) for each in space.dimensions)
    points = [
        {each.name: each.extremes()[(i + shift * n) % len(each.extremes())] for n, each in enumerate(space.dimensions)}
        for shift in range(min(len(space.dimensions), 2))
        for i in range(count)
    ]
    with log.captured():
        examples = [space.trials(point, _EXAMPLE)[0] for point in points]
    examples = [Trial(_EXAMPLE, example.settings, example.translated) for example in examples]
    valid, problems = check_each(examples, folder, resources)
    if not valid:
        refuse([without_name(problem) for problem in problems])
    for name in _SAME_IN_ALL:
        given, planned = {x.settings.get(name) for x in examples}, {getattr(x.plan.config, name) for x in valid}
        if len(given) > 1 or len(planned) > 1:
            raise SettingsError(f"These trials would differ in {name}, so their scores would not compare. Set it once.")
    with log.captured():
        check_unused_settings(valid)
    for note in valid[0].plan.review.notes:
        if all(note in run.plan.review.notes for run in valid):  # the others have the values of one example
            logger.info(note)
    for problem in problems:
        logger.info(f"Combinations that are not valid will be skipped, such as: {without_name(problem)}")
    return valid


def without_name(problem: str) -> str:
    return problem.partition(": ")[2]


def default_coordinates(space: SearchSpace, resources: SweepResources) -> dict[str, float]:
    """The defaults of the searched settings, where they lie in the space, so that a search has them to beat."""
    names = [each.name for each in space.dimensions]
    try:
        with log.captured():
            settings = space.trials({each.name: each.extremes()[0] for each in space.dimensions}, _EXAMPLE)[0].settings
            config = resources.plan({name: value for name, value in settings.items() if name not in names}).config
    except (SettingsError, RunError):  # the other settings need a searched one
        return {}
    found = {
        each.name: each.coordinate_of(vars(config)[each.name]) for each in space.dimensions if each.name in settings
    }
    return {name: coordinate for name, coordinate in found.items() if coordinate is not None}


def resumable_record(space: SearchSpace, folder: Path) -> SearchRecord:
    """The folder's record, or a new one. Scores compare only while the ranges and the other settings stay the same."""
    with log.captured():
        start = {each.name: each.extremes()[0] for each in space.dimensions}
        runs = space.trials(start, _EXAMPLE)
    may_change = {*settings_of(MachineSettings), "variant", "seed"} - {"num_envs", "num_envs_per_worker", "async_rl"}
    definition = {name: value for name, value in runs[0].settings.items() if name not in may_change}
    definition |= {each.name: {each.kind: each.values} for each in space.dimensions}
    definition = json.loads(json.dumps(comparable(definition | {"seeds": [run.settings["seed"] for run in runs]})))
    record = read_search(folder)
    if not (record and record.trials):
        return SearchRecord(definition)
    for name in [each.name for each in space.dimensions] + [*definition, *record.definition]:
        before, now = (json.dumps(x[name]) if name in x else "its default" for x in (record.definition, definition))
        if before != now:
            raise SettingsError(
                f"The search in {folder} was started with {name}: {before}, and would now have {now}. "
                "Undo that, or give another --experiment."
            )
    return record
