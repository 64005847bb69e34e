"""Checks every trial, and pins the settings that affect its learning, before the first trial starts."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.context import EnvCosts, Hardware
from asyncrl.config.env_settings import EvalSettings
from asyncrl.config.fields import AUTO, settings_of
from asyncrl.config.given import Given
from asyncrl.config.plain_values import encode, encode_settings
from asyncrl.config.resume import DEPEND_ON_LIMIT
from asyncrl.config.review import describe_unused
from asyncrl.config.settings import LIMITS, MachineSettings, RunSettings, chosen
from asyncrl.core import log
from asyncrl.core.errors import RunError, SettingsError, refuse
from asyncrl.core.user_code import same_env
from asyncrl.experiments.sweeps.grid import Trial
from asyncrl.runner.plan import Plan, make_plan
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.format import FORMAT_VERSION, check_version, write_json
from asyncrl.runs.progress import Progress, run_limit_reached
from asyncrl.runs.record import recorded_settings

logger = logging.getLogger(__name__)

_MAX_PROBLEMS = 10
_MAY_CHANGE = {
    *settings_of(RunSettings),
    *settings_of(EvalSettings),
    *settings_of(MachineSettings),
    *DEPEND_ON_LIMIT,
    "info_keys",
}
_MAY_CHANGE -= {"algo", "algo_kwargs", "env", "env_kwargs", "preset", "num_envs", "async_rl"}


class SweepResources:
    """The hardware and env costs for which every trial's defaults are chosen, saved in sweep.json.

    Trials that start later, on fewer cores or on another machine, therefore learn with the same settings as the first.
    """

    def __init__(self, folder: Path, cores: int, free_bytes: int, remote: bool = False) -> None:
        self._remote = remote
        self._path = folder / "sweep.json"
        self._record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "cores": cores,
            "free_bytes": free_bytes,
            "envs": {},
        }
        if self._path.exists():
            try:
                self._record = json.loads(self._path.read_bytes())
            except (OSError, ValueError) as error:
                raise SettingsError(f"Cannot read {self._path}: {error}. Restore it, or delete it.") from None
            check_version(self._record, self._path)

    def plan(self, settings: dict[str, Any]) -> Plan:
        def use_saved(hardware: Hardware, costs: EnvCosts) -> tuple[Hardware, EnvCosts]:
            env = json.dumps([settings["env"], encode(settings.get("env_kwargs"))], sort_keys=True, default=str)
            per_trial = {name: self._record[name] for name in ("cores", "free_bytes")}
            timed = self._record["envs"].setdefault(env, {"step_seconds": costs.step_seconds, "nbytes": costs.nbytes})
            return dataclasses.replace(hardware, **per_trial), dataclasses.replace(costs, **timed)

        local = settings | ({"device": AUTO} if self._remote else {})  # the cluster's GPUs are not here
        return make_plan(Given(local, strict=False), None, use_saved)

    def save(self) -> None:
        write_json(self._path, self._record)


@dataclass(frozen=True)
class CheckedTrial:
    requested: Trial
    settings: dict[str, Any]
    """All the settings passed to the trial's train command."""
    plan: Plan
    folder: RunFolder
    finished: bool

    @property
    def name(self) -> str:
        return self.requested.name


def check_trials(trials: list[Trial], folder: Path, resources: SweepResources) -> list[CheckedTrial]:
    """Raises one error that lists the problems of all trials."""
    checked, problems = check_each(trials, folder, resources)
    refuse(problems)
    check_unused_settings(checked)
    return checked


def check_each(trials: list[Trial], folder: Path, resources: SweepResources) -> tuple[list[CheckedTrial], list[str]]:
    """The valid trials, each with only the settings that it uses, and the problems of the others."""
    plans: dict[str, Plan | None] = {}
    checked, problems = [], dict[str, str]()
    for trial in trials:
        settings = trial.settings | {"train_dir": str(folder), "experiment": trial.name}
        try:
            if (key := repr(sorted((trial.settings | {"seed": 0}).items()))) not in plans:
                plans[key] = None  # if the trial is invalid, its other seeds are not tried
                plans[key] = resources.plan(settings)
            if plan := plans[key]:
                used = {name: value for name, value in settings.items() if name in plan.review.given}
                checked.append(_check(trial, used, plan, RunFolder(folder / trial.name)))
        except (SettingsError, RunError) as error:
            problems.setdefault(str(error), f"{trial.name}: {error}")
            if len(problems) == _MAX_PROBLEMS:
                break
    return checked, list(problems.values())


def check_unused_settings(checked_trials: list[CheckedTrial]) -> None:
    """Reject a setting that none of its trials uses, and log what is dropped or overridden."""
    trials = [(checked.requested, checked) for checked in checked_trials]
    used = {name for trial, checked in trials for name in trial.settings if name not in checked.plan.review.unused}
    problems: dict[str, str] = {}
    notes: dict[str, list[str]] = {}
    for trial, checked in trials:
        unread = checked.plan.review.refused
        # A trial that was started with the setting still resumes.
        saved = recorded_settings(checked.folder.read_record()) if unread and checked.folder.is_used() else {}
        allowed = used | trial.translated | {name for name in saved if saved[name] == trial.settings.get(name, AUTO)}
        for problem in describe_unused({name: unread[name] for name in unread if name not in allowed}, "This sweep"):
            problems.setdefault(problem, f"{trial.name}: {problem}")
        warnings = [f"Warning: {text}" for text in describe_unused(unread, with_fix=False)]
        for note in (*warnings, *checked.plan.review.notes):
            notes.setdefault(note, []).append(trial.name)
    refuse(list(problems.values())[:_MAX_PROBLEMS])
    for note, names in notes.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        logger.info(f"{names[0]}{others}: {note}")


def _sizes(plan: Plan) -> dict[str, Any]:
    """The settings that affect learning and would otherwise follow a trial's cores, or a timing."""
    c = plan.config
    names = ["num_envs", *(name for name in ("num_epochs", "replay_ratio") if name not in plan.review.unused)]
    if c.spec.hogwild:
        names.append("num_workers")
    if not c.spec.uses_replay:
        names += ["rollout", "batch_size"]
    if c.schedule:  # a batch_size that is given would otherwise be left out of it
        names.append("schedule")
    return {name: getattr(c, name) for name in names}


def _limit_reached(plan: Plan, folder: RunFolder) -> str | None:
    progress = Progress(plan.config, plan.env_spec.frame_skip)
    with log.captured():  # the trial itself warns of a damaged checkpoint
        latest = folder.checkpoints().read_latest()
    if latest:
        progress.load_state_dict(latest[1]["progress"])
    return progress.reached()


def _check(trial: Trial, settings: dict[str, Any], plan: Plan, folder: RunFolder) -> CheckedTrial:
    finished, sizes = False, _sizes(plan)
    if folder.is_used():
        record = folder.read_record()
        saved = encode_settings(recorded_settings(record))
        # A resume keeps the saved value of an automatic setting, whatever its default is by now.
        kept = {key for key in plan.auto if key in record["auto"] or key not in record or key in sizes}
        sizes |= {key: saved[key] for key in kept & sizes.keys()}
        skipped = _MAY_CHANGE | plan.review.unused.keys() | kept
        if same_env(record["env"], plan.env_spec.name):
            skipped.add("env")
        for key, value in encode_settings(chosen(plan.config)).items():
            if key not in skipped and json.dumps(saved[key], default=str) != json.dumps(value):
                raise SettingsError(
                    f"It was started with {key}={saved[key]}, and would now have {value}. "
                    "Undo that, or give another --experiment."
                )
        finished = (
            run_limit_reached([_limit_reached(plan, folder.of_policy(p)) for p in range(len(plan.policies))])
            is not None
        )
    # A resume would otherwise keep a limit that was removed from the sweep file.
    settings = settings | sizes | {limit: getattr(plan.config, limit) for limit in LIMITS}
    settings["num_envs_per_worker"] = AUTO
    return CheckedTrial(
        trial, {key: value for key, value in settings.items() if value is not AUTO}, plan, folder, finished
    )
