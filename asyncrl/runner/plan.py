"""Everything that is decided and checked before a run starts. Making a plan writes nothing."""

import dataclasses
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl import plugins, user_code
from asyncrl.config.fields import AUTO, defaults, specs
from asyncrl.config.files import PLACE_SETTINGS
from asyncrl.config.given import Given
from asyncrl.config.kinds import EnvCosts, Hardware, Kind
from asyncrl.config.resolve import carry_over, with_preset
from asyncrl.config.review import Review, review_settings
from asyncrl.config.settings import Config, chosen
from asyncrl.config.usage import EnvTraits
from asyncrl.envs.atari_protocol import named_protocol
from asyncrl.envs.probe import Probe, probe
from asyncrl.envs.registry import find_task, names_code
from asyncrl.envs.seating import Seats, column_counts, seat_all, spaces_by_policy
from asyncrl.envs.task import Task
from asyncrl.errors import NeedsEnv, SettingsError
from asyncrl.playing.source import open_checkpoint
from asyncrl.ranks import Rank
from asyncrl.runner.checks import check_opponent, check_ranks, check_task, find_hardware, with_usable_precision
from asyncrl.runner.policy_plan import PolicyPlan, check_same_policies, plan_policy
from asyncrl.runner.room import check_layers, check_open_files, check_room, check_shm
from asyncrl.runner.stalls import Watchdog
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.progress import limit_of_all
from asyncrl.runs.record import Record, make_record, recorded_settings
from asyncrl.runs.warm_start import network_settings
from asyncrl.spaces import Spaces


@dataclass(frozen=True)
class Plan:
    config: Config
    task: Task
    kind: Kind
    auto: list[str]
    """The settings that the user left to us."""
    policies: list[PolicyPlan]
    seats: list[Seats]
    notes: list[str]
    costs: EnvCosts
    shaping: dict[str, float]
    """The constants of the env's reward."""
    nbytes: int
    """Roughly the memory that it takes."""
    rank: Rank | None
    review: Review
    run_id: str | None

    @property
    def first(self) -> PolicyPlan:
        return self.policies[0]

    @property
    def has_rivals(self) -> bool:
        """Whether different players meet in a game."""
        return any(len(set(table)) > 1 for table in self.seats)

    @property
    def writes(self) -> bool:
        return not (self.rank and self.rank.index)

    def reached(self) -> str | None:
        """The limit at which the run already stands."""
        return limit_of_all([own.progress.reached() for own in self.policies])

    def record(self, folder: RunFolder) -> Record:
        config = dataclasses.replace(self.config, experiment=self.config.experiment or folder.path.name)
        return make_record(config, self.auto, self.task.source, self.run_id)


Basis = Callable[[Hardware, EnvCosts], tuple[Hardware, EnvCosts]]


def make_plan(
    given: Mapping[str, Any],
    resumed: RunFolder | None,
    basis: Basis = lambda *found: found,
    rank: Rank | None = None,
    lead: Record | None = None,
) -> Plan:
    """`given` is the user's typed settings. `resumed` is the folder to go on with, if any.

    `basis` turns the machine and the env's costs, as found, into those that the settings are chosen for.
    Another rank takes rank 0's record as its `lead`, just as a resume takes the saved one.
    """
    notes: list[str] = []
    given = Given.of(given)
    record = resumed.read_record() if resumed else lead
    saved, kept = _earlier_settings(record, given) if record else ({}, {})
    if (origin := (kept | dict(given)).get("init_from", AUTO)) not in (AUTO, None):
        given = given.changed({"init_from": str(Path(origin).expanduser().absolute())})
        if not (resumed and resumed.checkpoints().exist()):
            kept = network_settings(open_checkpoint(origin)[1], (defaults(Config) | kept | dict(given))["algo"]) | kept
    fixed = {name: value for name, value in {**kept, **given}.items() if value is not AUTO}
    if resumed and resumed.checkpoints().exist():
        check_same_policies(fixed, saved)

    hardware = find_hardware(fixed.get("device", "cpu" if fixed.get("algo") == "a3c" else AUTO))
    sharers = rank.local_count if rank else 1
    hardware = dataclasses.replace(hardware, free_bytes=hardware.free_bytes // sharers, ranks=rank.count if rank else 1)
    task, found = _probe_task(fixed, "env" in given)
    by_task = {"env": task.name, "native_vector_env": bool(task.native)} | (
        task.protocol.settings() if task.protocol else {}
    )
    kind = _kind(task, of_agents := list(found.agents.values()) or [found.spaces])
    review = review_settings(given, saved, kept, by_task, EnvTraits(kind, of_agents), *basis(hardware, found.costs))
    given, config = review.given, with_usable_precision(review.config, notes.append)
    notes += review.notes + _remarks(config, found, task, hardware)
    if found.one_object and (config.num_envs > found.costs.width or config.eval_every_steps):
        raise SettingsError(
            f"{task.name} returns the same env object every time, so the run's envs would step one another. "
            "Build a new env inside the function, as in `lambda: MyEnv()`."
        )
    check_ranks(config, rank)
    spaces = spaces_by_policy(config, found.named_agents) if task.agents else [found.spaces] * config.num_policies
    seats = seat_all(config, list(found.named_agents), task.vector_width or 1)
    check_task(config, task, spaces)
    check_opponent(config, task, found)
    check_layers(config)

    agents = column_counts(seats)
    policies = [plan_policy(config, i, agents[i], own, task, resumed, notes.append) for i, own in enumerate(spaces)]
    notes += [
        f"Changed {name} from {saved[name]} to {value}."
        for name, value in chosen(config).items()
        if saved and name not in PLACE_SETTINGS and saved[name] not in (AUTO, value)
    ]
    nbytes = check_room(config, task, policies, resumed, sharers)
    notes += policies[0].algorithm.remarks()
    check_open_files(config)
    check_shm(
        task, (sharers * config.num_envs + bool(config.eval_every_steps) * len(policies)) * max(len(task.agents), 1)
    )

    was_auto = record["auto"] if record else specs(Config)
    auto = [name for name in specs(Config) if (given[name] is AUTO if name in given else name in was_auto)]
    run_id = record.get("run_id") if record else secrets.token_hex(8)
    return Plan(
        config, task, kind, auto, policies, seats, notes, found.costs, found.shaping, nbytes, rank, review, run_id
    )


def _earlier_settings(record: Record, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those in the record, and those of them that still hold."""
    if isinstance(env := given.get("env"), str) and env.rpartition(":")[0].endswith(".py"):
        user_code.load(env.rpartition(":")[0])  # it may register the run's encoder
    saved = recorded_settings(record)
    if "env" not in given and record["task_source"] == "code" and not names_code(record["env"]):
        plugins.find("env", record["env"], record.get("plugin"))
    kept = carry_over(saved, record["auto"], given)
    return saved, {name: value for name, value in kept.items() if name not in PLACE_SETTINGS}


def _probe_task(settings: Mapping[str, Any], env_was_given: bool) -> tuple[Task, Probe]:
    watchdog = Watchdog(
        (defaults(Config) | dict(settings))["stall_timeout_sec"], lambda text: print(text, file=sys.stderr)
    )
    watchdog.patience.name = "The first env"
    with closing(watchdog), watchdog.watching(starting=True):
        task = _find_task(settings, env_was_given)
        check_shm(task, 1)
        found = probe(task, trial=True)
    wanted = settings.get("native_vector_env", AUTO)
    if wanted is True and not (task.native or found.vector_width):
        raise SettingsError(
            f"{task.name} has no native vector env{' that takes --env_kwargs' * bool(task.kwargs)}. "
            "Leave out --native_vector_env, or return a vector env from a factory."
        )
    native = task.native if wanted else None
    return dataclasses.replace(task, vector_width=found.vector_width, agents=tuple(found.agents), native=native), found


def _find_task(settings: Mapping[str, Any], env_was_given: bool) -> Task:
    if "env" not in settings:
        raise SettingsError("Name an env, as in --env doom_battle. `asyncrl list` shows the built-in tasks.")
    env = settings["env"]
    if not env_was_given and names_code(env):
        raise NeedsEnv(env)
    if isinstance(env, str) and named_protocol(env):  # a preset may set the size of the frames
        settings = with_preset(settings, "atari")
    else:  # the review refuses those that the user wrote
        settings = {name: value for name, value in settings.items() if not name.startswith("atari_")}
    return find_task(env, settings.get("env_kwargs", {}), settings)


def _kind(task: Task, spaces: list[Spaces]) -> Kind:
    if task.source == "doom" or task.source == "atari":
        return task.source
    if any(own.has_images for own in spaces):
        return "pixels"
    return "continuous" if any(own.continuous_size for own in spaces) else "discrete"


def _remarks(c: Config, found: Probe, task: Task, hardware: Hardware) -> list[str]:
    notes, costs = [], found.costs
    if any(spaces.masked for spaces in (found.spaces, *found.agents.values())):
        notes.append("Found an action mask. Only legal actions are taken, and policy.act needs the mask too.")
    if found.normalizes_rewards:
        notes.append("A wrapper normalises this env's rewards. Scores are the env's own returns, from below it.")
    if c.num_envs * costs.nbytes > hardware.free_bytes and not task.env_bytes:
        notes.append(  # not a refusal, since the first env's cost includes its imports
            f"One env took {costs.nbytes / 2**20:,.0f} MiB, and {hardware.free_bytes / 2**20:,.0f} MiB is free. "
            f"If {c.num_envs} do not fit, lower --num_envs."
        )
    return notes
