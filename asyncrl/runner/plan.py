"""Everything that is decided and checked before a run starts. Making a plan writes nothing."""

import dataclasses
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.context import EnvCosts, EnvFamily, Hardware
from asyncrl.config.fields import AUTO, defaults, specs
from asyncrl.config.files import PLACE_SETTINGS
from asyncrl.config.given import Given
from asyncrl.config.resolve import carry_over, with_preset
from asyncrl.config.review import Review, review_settings
from asyncrl.config.settings import Config, chosen
from asyncrl.config.usage import EnvTraits
from asyncrl.core import plugins, user_code
from asyncrl.core.errors import NeedsEnv, SettingsError
from asyncrl.core.spaces import Spaces
from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.envs.policy_mapping import AgentPolicies, agent_counts, assign_policies, spaces_by_policy
from asyncrl.envs.probe import Probe, probe
from asyncrl.envs.registry import find_env_spec, names_code
from asyncrl.envs.spec import EnvSpec
from asyncrl.runner.checks import check_env_spec, check_opponent, check_ranks, find_hardware, with_usable_precision
from asyncrl.runner.executors.stalls import Watchdog
from asyncrl.runner.policy_plan import PolicyPlan, check_same_policies, plan_policy
from asyncrl.runner.resource_checks import check_layers, check_open_files, check_resources, check_shm
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.lookup import open_checkpoint
from asyncrl.runs.progress import limit_of_all
from asyncrl.runs.record import Record, make_record, recorded_settings
from asyncrl.runs.warm_start import network_settings
from asyncrl.system.ranks import Rank


@dataclass(frozen=True)
class Plan:
    config: Config
    env_spec: EnvSpec
    kind: EnvFamily
    auto: list[str]
    """The settings that the user left to us."""
    policies: list[PolicyPlan]
    agent_policies: list[AgentPolicies]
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
        return any(len(set(table)) > 1 for table in self.agent_policies)

    @property
    def writes(self) -> bool:
        return not (self.rank and self.rank.index)

    def reached(self) -> str | None:
        """The limit at which the run already stands."""
        return limit_of_all([own.progress.reached() for own in self.policies])

    def record(self, folder: RunFolder) -> Record:
        config = dataclasses.replace(self.config, experiment=self.config.experiment or folder.path.name)
        return make_record(config, self.auto, self.env_spec.source, self.run_id)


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
    env_spec, found = _probe_task(fixed, "env" in given)
    by_task = {"env": env_spec.name, "native_vector_env": bool(env_spec.native)} | (
        env_spec.protocol.settings() if env_spec.protocol else {}
    )
    kind = _kind(env_spec, of_agents := list(found.agents.values()) or [found.spaces])
    review = review_settings(given, saved, kept, by_task, EnvTraits(kind, of_agents), *basis(hardware, found.costs))
    given, config = review.given, with_usable_precision(review.config, notes.append)
    notes += review.notes + _remarks(config, found, env_spec, hardware)
    if found.one_object and (config.num_envs > found.costs.width or config.eval_every_steps):
        raise SettingsError(
            f"{env_spec.name} returns the same env object every time, so the run's envs would step one another. "
            "Build a new env inside the function, as in `lambda: MyEnv()`."
        )
    check_ranks(config, rank)
    spaces = spaces_by_policy(config, found.named_agents) if env_spec.agents else [found.spaces] * config.num_policies
    agent_policies = assign_policies(config, list(found.named_agents), env_spec.vector_width or 1)
    check_env_spec(config, env_spec, spaces)
    check_opponent(config, env_spec, found)
    check_layers(config)

    agents = agent_counts(agent_policies)
    policies = [plan_policy(config, i, agents[i], own, env_spec, resumed, notes.append) for i, own in enumerate(spaces)]
    notes += [
        f"Changed {name} from {saved[name]} to {value}."
        for name, value in chosen(config).items()
        if saved and name not in PLACE_SETTINGS and saved[name] not in (AUTO, value)
    ]
    nbytes = check_resources(config, env_spec, policies, resumed, sharers)
    notes += policies[0].algorithm.remarks()
    check_open_files(config)
    check_shm(
        env_spec,
        (sharers * config.num_envs + bool(config.eval_every_steps) * len(policies)) * max(len(env_spec.agents), 1),
    )

    was_auto = record["auto"] if record else specs(Config)
    auto = [name for name in specs(Config) if (given[name] is AUTO if name in given else name in was_auto)]
    run_id = record.get("run_id") if record else secrets.token_hex(8)
    return Plan(
        config,
        env_spec,
        kind,
        auto,
        policies,
        agent_policies,
        notes,
        found.costs,
        found.shaping,
        nbytes,
        rank,
        review,
        run_id,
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


def _probe_task(settings: Mapping[str, Any], env_was_given: bool) -> tuple[EnvSpec, Probe]:
    watchdog = Watchdog(
        (defaults(Config) | dict(settings))["stall_timeout_sec"], lambda text: print(text, file=sys.stderr)
    )
    watchdog.patience.name = "The first env"
    with closing(watchdog), watchdog.watching(starting=True):
        env_spec = _find_task(settings, env_was_given)
        check_shm(env_spec, 1)
        found = probe(env_spec, trial=True)
    wanted = settings.get("native_vector_env", AUTO)
    if wanted is True and not (env_spec.native or found.vector_width):
        raise SettingsError(
            f"{env_spec.name} has no native vector env{' that takes --env_kwargs' * bool(env_spec.kwargs)}. "
            "Leave out --native_vector_env, or return a vector env from a factory."
        )
    native = env_spec.native if wanted else None
    return dataclasses.replace(
        env_spec, vector_width=found.vector_width, agents=tuple(found.agents), native=native
    ), found


def _find_task(settings: Mapping[str, Any], env_was_given: bool) -> EnvSpec:
    if "env" not in settings:
        raise SettingsError("Name an env, as in --env doom_battle. `asyncrl list` shows the built-in tasks.")
    env = settings["env"]
    if not env_was_given and names_code(env):
        raise NeedsEnv(env)
    if isinstance(env, str) and named_protocol(env):  # a preset may set the size of the frames
        settings = with_preset(settings, "atari")
    else:  # the review refuses those that the user wrote
        settings = {name: value for name, value in settings.items() if not name.startswith("atari_")}
    return find_env_spec(env, settings.get("env_kwargs", {}), settings)


def _kind(env_spec: EnvSpec, spaces: list[Spaces]) -> EnvFamily:
    if env_spec.source == "doom" or env_spec.source == "atari":
        return env_spec.source
    if any(own.has_images for own in spaces):
        return "pixels"
    return "continuous" if any(own.continuous_size for own in spaces) else "discrete"


def _remarks(c: Config, found: Probe, env_spec: EnvSpec, hardware: Hardware) -> list[str]:
    notes, costs = [], found.costs
    if any(spaces.masked for spaces in (found.spaces, *found.agents.values())):
        notes.append("Found an action mask. Only legal actions are taken, and policy.act needs the mask too.")
    if found.normalizes_rewards:
        notes.append("A wrapper normalises this env's rewards. Scores are the env's own returns, from below it.")
    if c.num_envs * costs.nbytes > hardware.free_bytes and not env_spec.env_bytes:
        notes.append(  # not a refusal, since the first env's cost includes its imports
            f"One env took {costs.nbytes / 2**20:,.0f} MiB, and {hardware.free_bytes / 2**20:,.0f} MiB is free. "
            f"If {c.num_envs} do not fit, lower --num_envs."
        )
    return notes
