"""Everything that is decided and checked before a run starts. Making a plan writes nothing."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl import machine, plugins, user_code
from asyncrl.config.fields import AUTO, defaults, specs
from asyncrl.config.files import PLACE_SETTINGS
from asyncrl.config.kinds import EnvCosts, Hardware, Kind
from asyncrl.config.q_settings import QNetworkSettings
from asyncrl.config.resolve import carry_over, resolve, with_preset
from asyncrl.config.settings import Config, ModelSettings, chosen
from asyncrl.envs.atari_protocol import named_protocol
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_task, names_code
from asyncrl.envs.task import Task
from asyncrl.errors import NeedsEnv, SettingsError, refuse
from asyncrl.learners.base import Algorithm
from asyncrl.learners.registry import make_algorithm
from asyncrl.playing.source import open_checkpoint
from asyncrl.runner.checks import (
    check_layers,
    check_memory,
    check_open_files,
    check_shm,
    check_task,
    find_hardware,
    with_usable_precision,
)
from asyncrl.runner.stalls import Watchdog
from asyncrl.runs.checkpoints import Contents
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.progress import Progress
from asyncrl.runs.record import Record, make_record, recorded_settings
from asyncrl.runs.warm_start import describe_fit, network_settings
from asyncrl.spaces import Spaces
from asyncrl.trajectory import Column, row_columns
from asyncrl.workers.hogwild import hogwild_layout
from asyncrl.workers.snapshot import snapshot_layout

_OVERRULED = {
    "num_envs": "the factory's vector envs cannot be split",
    "num_envs_per_worker": "the factory's vector envs cannot be split",
    "batch_size": "an update of a2c, or of an a3c replica, is one rollout of all its envs",
    "burn_in": "a network with no recurrent core has no state to warm up",
}


@dataclass(frozen=True)
class Plan:
    algorithm: Algorithm[Any]
    task: Task
    auto: list[str]
    """The settings that the user left to us."""
    columns: dict[str, Column]
    shared: dict[str, Column]
    """The layout of the weights in shared memory."""
    state_size: int
    parameters: int
    progress: Progress
    """Where the run starts from."""
    resume_from: Path | None
    notes: list[str]
    costs: EnvCosts
    nbytes: int
    """Roughly the memory that it takes."""

    @property
    def config(self) -> Config:
        return self.algorithm.config

    def record(self, folder: RunFolder) -> Record:
        config = dataclasses.replace(self.config, experiment=self.config.experiment or folder.path.name)
        return make_record(config, self.auto, self.task.source)


Basis = Callable[[Hardware, EnvCosts], tuple[Hardware, EnvCosts]]


def make_plan(given: Mapping[str, Any], resumed: RunFolder | None, basis: Basis = lambda *found: found) -> Plan:
    """`given` is the user's typed settings. `resumed` is the folder to go on with, if any.

    `basis` turns the machine and the env's costs, as found, into those that the settings are chosen for.
    """
    notes: list[str] = []
    record = resumed.read_record() if resumed else None
    if record and isinstance(env := given.get("env"), str) and env.rpartition(":")[0].endswith(".py"):
        user_code.load(env.rpartition(":")[0])  # it may register the run's encoder
    saved = recorded_settings(record) if record else {}
    kept = carry_over(saved, record["auto"], given) if record else {}
    kept = {name: value for name, value in kept.items() if name not in PLACE_SETTINGS}
    latest = resumed.checkpoints().read_latest(notes.append) if resumed else None
    if record and "env" not in given and record["task_source"] == "code" and not names_code(record["env"]):
        plugins.find("env", record["env"], record.get("plugin"))
    source = None
    if (origin := (kept | dict(given)).get("init_from", AUTO)) not in (AUTO, None):
        given = {**given, "init_from": str(Path(origin).expanduser().absolute())}
        source = None if latest else open_checkpoint(origin)[1]
    if source:
        kept = network_settings(source, (defaults(Config) | kept | dict(given))["algo"]) | kept
    fixed = {name: value for name, value in {**kept, **given}.items() if value is not AUTO}

    hardware = find_hardware(fixed.get("device", "cpu" if fixed.get("algo") == "a3c" else AUTO))
    watchdog = Watchdog((defaults(Config) | fixed)["stall_timeout_sec"], lambda text: print(text, file=sys.stderr))
    watchdog.patience.name = "The first env"
    with closing(watchdog), watchdog.watching(starting=True):
        task = _find_task(fixed, env_was_given="env" in given)
        check_shm(task, 1)
        found = probe(task, timed=True, warn=notes.append)
    spaces, task = found.spaces, _with_vector_form(task, found.vector_width, fixed)
    by_task = {"env": task.name, "native_vector_env": bool(task.native)} | (
        task.protocol.settings() if task.protocol else {}
    )
    config = resolve({**given, **by_task}, kept, _kind(task, spaces), *basis(hardware, found.costs))
    config = with_usable_precision(config, notes.append)
    notes += [
        f"Using {name}={getattr(config, name)}, not {given[name]}: {reason}."
        for name, reason in _OVERRULED.items()
        if given.get(name, AUTO) not in (AUTO, getattr(config, name))
    ]
    if config.num_envs * found.costs.nbytes > hardware.free_bytes and not task.env_bytes:
        notes.append(  # not a refusal, since the first env's cost includes its imports
            f"One env took {found.costs.nbytes / 2**20:,.0f} MiB, and {hardware.free_bytes / 2**20:,.0f} MiB is free. "
            f"If {config.num_envs} do not fit, lower --num_envs."
        )
    check_task(config, task, spaces)
    check_layers(config)
    algorithm = make_algorithm(config, spaces)
    model = algorithm.empty_model()
    columns = row_columns(spaces, config.info_keys) | algorithm.columns(model)

    progress, resume_from = Progress(config, task.frame_skip), None
    if source:
        notes.append(describe_fit(model, source, str(config.init_from)))
    if latest:
        resume_from, checkpoint = latest
        _check_fits(config, spaces, checkpoint)
        progress.load_state_dict(checkpoint["progress"])
        notes.append(f"Resuming from {resume_from.name}, at {progress.steps:,} steps.")
    elif resumed:
        notes.append("This run has no checkpoint yet, so it starts from step 0.")
    notes += [
        f"Changed {name} from {saved[name]} to {value}."
        for name, value in chosen(config).items()
        if saved and name not in PLACE_SETTINGS and saved[name] not in (AUTO, value)
    ]
    # A new run has no folder yet, but will be on the same disk as this one.
    data = (resumed or RunFolder.named(config.train_dir, config.experiment or "new")).replay
    needed = check_memory(algorithm, model, columns, task)
    algorithm.check_room(model, machine.available_memory() - needed, data, resumed is not None)
    notes += algorithm.remarks()
    check_open_files(config)
    check_shm(task, config.num_envs + bool(config.eval_every_steps))

    was_auto = record["auto"] if record else specs(Config)
    auto = [name for name in specs(Config) if (given[name] is AUTO if name in given else name in was_auto)]
    parameters = sum(p.numel() for p in model.parameters())
    shared = hogwild_layout(model) if algorithm.hogwild else snapshot_layout(model)
    sizes = found.costs, needed + algorithm.data_bytes(model)
    return Plan(
        algorithm, task, auto, columns, shared, model.state_size, parameters, progress, resume_from, notes, *sizes
    )


def _find_task(settings: Mapping[str, Any], env_was_given: bool) -> Task:
    if "env" not in settings:
        raise SettingsError("Name an env, as in --env doom_battle. `asyncrl list` shows the built-in tasks.")
    env = settings["env"]
    if not env_was_given and names_code(env):
        raise NeedsEnv(env)
    if isinstance(env, str) and named_protocol(env):  # a preset may set the size of the frames
        settings = with_preset(settings, "atari")
    return find_task(env, settings.get("env_kwargs", {}), settings)


def _with_vector_form(task: Task, vector_width: int | None, settings: Mapping[str, Any]) -> Task:
    wanted = settings.get("native_vector_env", AUTO)
    if wanted is True and not (task.native or vector_width):
        raise SettingsError(
            f"{task.name} has no native vector env{' that takes --env_kwargs' * bool(task.kwargs)}. "
            "Leave out --native_vector_env, or return a vector env from a factory."
        )
    return dataclasses.replace(task, vector_width=vector_width, native=task.native if wanted else None)


def _kind(task: Task, spaces: Spaces) -> Kind:
    if task.source == "doom" or task.source == "atari":
        return task.source
    if spaces.has_images:
        return "pixels"
    return "continuous" if spaces.continuous_size else "discrete"


def _check_fits(config: Config, spaces: Spaces, checkpoint: Contents) -> None:
    trained = recorded_settings(checkpoint["config"])
    fix = "Leave it out, or start another --experiment."
    problems = [
        f"--{name}={getattr(config, name)} does not fit the checkpoint, which has {trained[name]}. {fix}"
        for name in ("algo", "preset", "optimizer", *specs(ModelSettings), *specs(QNetworkSettings))
        if getattr(config, name) != trained[name]
    ]
    if mismatch := spaces.mismatch(Spaces.from_description(checkpoint["spaces"])):
        problems.append(f"{config.env} does not fit the checkpoint: {mismatch}. Start another --experiment.")
    refuse(problems)
