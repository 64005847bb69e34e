"""Checking every trial, and fixing what it learns with, before the first one starts."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.context import EnvCosts, Hardware
from asyncrl.config.fields import AUTO, specs
from asyncrl.config.given import Given
from asyncrl.config.plain_values import encode, encode_settings
from asyncrl.config.resume import FOLLOW_THE_LIMIT
from asyncrl.config.review import describe_unread
from asyncrl.config.settings import LIMITS, EvalSettings, MachineSettings, RunSettings, chosen
from asyncrl.core import log
from asyncrl.core.errors import RunError, SettingsError, refuse
from asyncrl.core.user_code import same_env
from asyncrl.experiments.sweeps.grid import Trial
from asyncrl.runner.plan import Plan, make_plan
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.format import FORMAT_VERSION, check_version, write_json
from asyncrl.runs.progress import Progress, limit_of_all
from asyncrl.runs.record import recorded_settings

logger = logging.getLogger(__name__)

_MOST_PROBLEMS = 10
_MAY_CHANGE = {*specs(RunSettings), *specs(EvalSettings), *specs(MachineSettings), *FOLLOW_THE_LIMIT, "info_keys"}
_MAY_CHANGE -= {"algo", "algo_kwargs", "env", "env_kwargs", "preset", "num_envs", "async_rl"}


class Basis:
    """The machine and the envs' costs that every trial's defaults are chosen for, kept in sweep.json.

    So trials that start later, on fewer cores or on another machine, learn with the same settings as the first.
    """

    def __init__(self, folder: Path, cores: int, free_bytes: int, remote: bool = False) -> None:
        self._remote = remote
        self._path = folder / "sweep.json"
        self._facts: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "cores": cores,
            "free_bytes": free_bytes,
            "envs": {},
        }
        if self._path.exists():
            try:
                self._facts = json.loads(self._path.read_bytes())
            except (OSError, ValueError) as error:
                raise SettingsError(f"Cannot read {self._path}: {error}. Restore it, or delete it.") from None
            check_version(self._facts, self._path)

    def plan(self, settings: dict[str, Any]) -> Plan:
        def basis(hardware: Hardware, costs: EnvCosts) -> tuple[Hardware, EnvCosts]:
            env = json.dumps([settings["env"], encode(settings.get("env_kwargs"))], sort_keys=True, default=str)
            share = {name: self._facts[name] for name in ("cores", "free_bytes")}
            timed = self._facts["envs"].setdefault(env, {"step_seconds": costs.step_seconds, "nbytes": costs.nbytes})
            return dataclasses.replace(hardware, **share), dataclasses.replace(costs, **timed)

        here = settings | ({"device": AUTO} if self._remote else {})  # its GPUs are elsewhere
        return make_plan(Given(here, strict=False), None, basis)

    def save(self) -> None:
        write_json(self._path, self._facts)


@dataclass(frozen=True)
class Checked:
    name: str
    settings: dict[str, Any]
    """All that its train command is given."""
    plan: Plan
    folder: RunFolder
    finished: bool


def check_trials(trials: list[Trial], folder: Path, basis: Basis) -> list[Checked]:
    """One error lists what is wrong with any of them. Each trial is given only the settings that it reads."""
    plans: dict[str, Plan | None] = {}
    checked, problems = [], dict[str, str]()
    for trial in trials:
        settings = trial.settings | {"train_dir": str(folder), "experiment": trial.name}
        try:
            if (key := repr(sorted((trial.settings | {"seed": 0}).items()))) not in plans:
                plans[key] = None  # if it is refused, its other seeds are not tried
                plans[key] = basis.plan(settings)
            if plan := plans[key]:
                read = {name: value for name, value in settings.items() if name in plan.review.given}
                checked.append(_check(trial.name, read | _sizes(plan), plan, RunFolder(folder / trial.name)))
        except (SettingsError, RunError) as error:
            problems.setdefault(str(error), f"{trial.name}: {error}")
            if len(problems) == _MOST_PROBLEMS:
                break
    refuse(list(problems.values()))
    _review(list(zip(trials, checked, strict=True)))
    return checked


def _review(trials: list[tuple[Trial, Checked]]) -> None:
    """Refuse a setting that none of the trials which have it reads, and say what is left out or overruled."""
    read = {name for trial, own in trials for name in trial.settings if name not in own.plan.review.unread}
    problems: dict[str, str] = {}
    notes: dict[str, list[str]] = {}
    for trial, own in trials:
        unread = own.plan.review.refused
        # A trial that was started with the setting still resumes.
        saved = recorded_settings(own.folder.read_record()) if unread and own.folder.is_used() else {}
        excused = read | trial.translated | {name for name in saved if saved[name] == trial.settings.get(name, AUTO)}
        for problem in describe_unread({name: unread[name] for name in unread if name not in excused}, "This sweep"):
            problems.setdefault(problem, f"{trial.name}: {problem}")
        warnings = [f"Warning: {text}" for text in describe_unread(unread, with_fix=False)]
        for note in (*warnings, *own.plan.review.notes):
            notes.setdefault(note, []).append(trial.name)
    refuse(list(problems.values())[:_MOST_PROBLEMS])
    for note, names in notes.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        logger.info(f"{names[0]}{others}: {note}")


def _sizes(plan: Plan) -> dict[str, Any]:
    """The settings that bear on learning and would otherwise follow a trial's cores, or a timing.

    The limits are here since a resume would keep one that has been taken out.
    """
    c = plan.config
    names = ["num_envs"]
    if c.spec.hogwild:
        names.append("num_workers")
    if not c.spec.uses_replay:
        names += ["rollout", "batch_size"]
    return {name: getattr(c, name) for name in (*names, *LIMITS)} | {"num_envs_per_worker": AUTO}


def _reached(plan: Plan, folder: RunFolder) -> str | None:
    progress = Progress(plan.config, plan.env_spec.frame_skip)
    with log.captured():  # the trial itself warns of a damaged checkpoint
        latest = folder.checkpoints().read_latest()
    if latest:
        progress.load_state_dict(latest[1]["progress"])
    return progress.reached()


def _check(name: str, settings: dict[str, Any], plan: Plan, folder: RunFolder) -> Checked:
    finished = False
    if folder.is_used():
        record = folder.read_record()
        saved = encode_settings(recorded_settings(record))
        # A resume keeps the saved value of a setting that is left to asyncrl, whatever its default is by now.
        kept = {key for key in plan.auto if key in record["auto"] or key not in record}
        skipped = _MAY_CHANGE | plan.review.unread.keys() | kept
        if same_env(record["env"], plan.env_spec.name):
            skipped.add("env")
        for key, value in encode_settings(chosen(plan.config)).items():
            if key not in skipped and json.dumps(saved[key], default=str) != json.dumps(value):
                raise SettingsError(
                    f"It was started with {key}={saved[key]}, and would now have {value}. "
                    "Undo that, or give another --experiment."
                )
        finished = limit_of_all([_reached(plan, folder.of_policy(p)) for p in range(len(plan.policies))]) is not None
    return Checked(name, {key: value for key, value in settings.items() if value is not AUTO}, plan, folder, finished)
