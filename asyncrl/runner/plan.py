"""Everything that is decided and checked before a run starts. Making a plan writes nothing."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from asyncrl.config.fields import AUTO, specs
from asyncrl.config.files import PLACE_SETTINGS
from asyncrl.config.presets import Kind
from asyncrl.config.resolve import carry_over, resolve
from asyncrl.config.settings import Config, ModelSettings, chosen
from asyncrl.envs.registry import find_task, names_code
from asyncrl.envs.task import Task
from asyncrl.errors import NeedsEnv, SettingsError, refuse
from asyncrl.learners.base import Algorithm
from asyncrl.learners.registry import make_algorithm
from asyncrl.runner.checks import check_memory, check_open_files, find_hardware
from asyncrl.runs.checkpoints import Contents
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.progress import Progress
from asyncrl.runs.record import Record, make_record, recorded_settings
from asyncrl.spaces import Spaces
from asyncrl.trajectory import Column, row_columns
from asyncrl.workers.snapshot import snapshot_layout


@dataclass(frozen=True)
class Plan:
    algorithm: Algorithm[Any]
    task: Task
    auto: list[str]
    """The settings that the user left to us."""
    columns: dict[str, Column]
    weights: dict[str, Column]
    state_size: int
    parameters: int
    progress: Progress
    """Where the run starts from."""
    resume_from: Path | None
    notes: list[str]

    @property
    def config(self) -> Config:
        return self.algorithm.config

    def record(self, folder: RunFolder) -> Record:
        config = dataclasses.replace(self.config, experiment=self.config.experiment or folder.path.name)
        return make_record(config, self.auto, self.task.source)


def make_plan(given: Mapping[str, Any], resumed: RunFolder | None) -> Plan:
    """`given` is the user's typed settings. `resumed` is the folder to go on with, if any."""
    notes: list[str] = []
    record = resumed.read_record() if resumed else None
    saved = recorded_settings(record) if record else {}
    kept = carry_over(saved, record["auto"], given) if record else {}
    kept = {name: value for name, value in kept.items() if name not in PLACE_SETTINGS}
    fixed = {name: value for name, value in {**kept, **given}.items() if value is not AUTO}

    hardware = find_hardware(fixed.get("device", AUTO))
    task = _find_task(fixed, env_was_given="env" in given)
    spaces = task.probe()
    config = resolve({**given, "env": task.name}, kept, _kind(task, spaces), hardware)
    if not config.serial_mode:
        _check_travels(task)
    algorithm = make_algorithm(config, spaces)
    model = algorithm.empty_model()
    columns = row_columns(spaces) | algorithm.columns(model)

    progress, resume_from = Progress(config, task.frame_skip), None
    if resumed and (latest := resumed.checkpoints().read_latest(notes.append)):
        resume_from, checkpoint = latest
        _check_fits(config, spaces, checkpoint)
        progress.load_state_dict(checkpoint["progress"])
        notes.append(f"Resuming from {resume_from.name}, at {progress.steps:,} steps.")
    elif resumed:
        notes.append("This run has no checkpoint yet, so it starts from step 0.")
    notes += [
        f"Changed {name} from {saved[name]} to {value}."
        for name, value in chosen(config).items()
        if saved and name not in PLACE_SETTINGS and value != saved[name]
    ]
    check_memory(algorithm, model, columns, task)
    check_open_files(config)

    was_auto = record["auto"] if record else specs(Config)
    auto = [name for name in specs(Config) if (given[name] is AUTO if name in given else name in was_auto)]
    parameters = sum(p.numel() for p in model.parameters())
    layout = snapshot_layout(model)
    return Plan(algorithm, task, auto, columns, layout, model.state_size, parameters, progress, resume_from, notes)


def _find_task(settings: Mapping[str, Any], env_was_given: bool) -> Task:
    if "env" not in settings:
        raise SettingsError("Name an env, as in --env doom_battle. `asyncrl list` shows the built-in tasks.")
    env = settings["env"]
    if not env_was_given and names_code(env):
        raise NeedsEnv(env)
    return find_task(env, settings.get("env_kwargs", {}))


def _kind(task: Task, spaces: Spaces) -> Kind:
    if task.source == "doom":
        return "doom"
    if spaces.has_images:
        return "pixels"
    return "continuous" if spaces.continuous_size else "discrete"


def _check_travels(task: Task) -> None:
    try:
        cloudpickle.dumps(task)
    except Exception as error:
        raise SettingsError(
            f"{task.name} cannot be sent to the workers: {error}. "
            "Create such objects inside the factory, or use --serial_mode."
        ) from None


def _check_fits(config: Config, spaces: Spaces, checkpoint: Contents) -> None:
    trained = recorded_settings(checkpoint["config"])
    fix = "Leave it out, or start another --experiment."
    problems = [
        f"--{name}={getattr(config, name)} does not fit the checkpoint, which has {trained[name]}. {fix}"
        for name in ("algo", "preset", *specs(ModelSettings))
        if getattr(config, name) != trained[name]
    ]
    if mismatch := spaces.mismatch(Spaces.from_description(checkpoint["spaces"])):
        problems.append(f"{config.env} does not fit the checkpoint: {mismatch}. Start another --experiment.")
    refuse(problems)
