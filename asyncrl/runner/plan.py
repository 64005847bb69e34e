"""Everything that is decided and checked before a run starts. Making a plan writes nothing."""

import dataclasses
import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from asyncrl.algorithms.registry import requested_spec
from asyncrl.config.context import EnvCosts, EnvFamily, Hardware
from asyncrl.config.defaults import ResolvedSettings
from asyncrl.config.fields import AUTO, defaults, settings_of
from asyncrl.config.given import Given
from asyncrl.config.resume import LOCATION_SETTINGS, kept_on_resume
from asyncrl.config.review import Review, review_settings
from asyncrl.config.settings import Config, chosen
from asyncrl.config.unused_settings import EnvTraits
from asyncrl.core import log, plugins, user_code
from asyncrl.core.errors import SettingsError, UntrustedEnvError, listed
from asyncrl.core.spaces import Spaces
from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.envs.named_wrappers import check_trusted
from asyncrl.envs.policy_mapping import AgentPolicies, agent_counts, assign_policies, spaces_by_policy
from asyncrl.envs.probe import Probe, probe
from asyncrl.envs.registry import find_env_spec, refers_to_code
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.suites import kwargs_may_name_code
from asyncrl.envs.tensor.building import TensorOptions
from asyncrl.evaluation.held_out import blaming_eval_env_kwargs, check_same_interface
from asyncrl.evaluation.player import default_num_envs
from asyncrl.runner import zero_sum
from asyncrl.runner.checks import (
    check_env_spec,
    check_opponent,
    check_ranks,
    find_hardware,
    prepare_fused_kernels,
    with_usable_precision,
)
from asyncrl.runner.device_choice import is_faster_on_cpu
from asyncrl.runner.executors.stalls import Watchdog
from asyncrl.runner.policy_plan import PolicyPlan, check_same_policies, plan_policy
from asyncrl.runner.resource_checks import check_layers, check_open_files, check_resources, check_shm
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.hub import is_on_hub, local_path
from asyncrl.runs.lookup import open_checkpoint
from asyncrl.runs.progress import run_limit_reached
from asyncrl.runs.record import Record, make_record, recorded_settings
from asyncrl.runs.warm_start import network_settings
from asyncrl.system.ranks import Rank

logger = logging.getLogger(__name__)

_IN_ONE_PROCESS = {"serial_mode": True, "num_workers": 1, "inference": "local"}


@dataclass(frozen=True)
class Plan:
    config: Config
    env_spec: EnvSpec
    eval_env_spec: EnvSpec
    """The evaluators' env. It has the `eval_env_kwargs`, and none of the optional `info`."""
    env_family: EnvFamily
    auto: list[str]
    """The settings that the user left to be chosen automatically."""
    policies: list[PolicyPlan]
    agent_policies: list[AgentPolicies]
    notes: list[str]
    """What was logged while planning. The run logs it again once it has a folder."""
    sources: dict[str, str]
    """Where each setting's value came from."""
    costs: EnvCosts
    shaping: dict[str, float]
    """The env's reward shaping constants."""
    nbytes: int
    """An estimate of the run's memory use."""
    rank: Rank | None
    review: Review
    run_id: str | None

    @property
    def first(self) -> PolicyPlan:
        return self.policies[0]

    @cached_property
    def has_opponents(self) -> bool:
        """Whether different policies, or a policy and its past versions, play in one env."""
        return any(len(set(policies)) > 1 for policies in self.agent_policies)

    @property
    def writes_files(self) -> bool:
        return not (self.rank and self.rank.index)

    def reached(self) -> str | None:
        """The limit that the run has already reached, if any."""
        return run_limit_reached([policy.progress.reached() for policy in self.policies])

    def record(self, folder: RunFolder) -> Record:
        config = dataclasses.replace(self.config, experiment=self.config.experiment or folder.path.name)
        return make_record(config, self.auto, self.env_spec.source, self.run_id)


AdjustResources = Callable[[Hardware, EnvCosts], tuple[Hardware, EnvCosts]]


def make_plan(
    given: Mapping[str, Any],
    resumed: RunFolder | None,
    adjust_resources: AdjustResources = lambda *measured: measured,
    rank: Rank | None = None,
    rank_0_record: Record | None = None,
) -> Plan:
    """`given` is the user's typed settings. `resumed` is the folder to resume, if any.

    `adjust_resources` maps the measured hardware and env costs to those that the settings are chosen for.
    Other ranks take their settings from rank 0's record, just as a resume takes them from the saved one.
    The caller must close the plan's `env_spec`.
    """
    with ExitStack() as on_error:
        plan = _make_plan(Given.of(given), resumed, adjust_resources, rank, rank_0_record, on_error)
        on_error.pop_all()
    return plan


def _make_plan(
    given: Given,
    resumed: RunFolder | None,
    adjust_resources: AdjustResources,
    rank: Rank | None,
    rank_0_record: Record | None,
    on_error: ExitStack,
) -> Plan:
    record = resumed.read_record() if resumed else rank_0_record
    has_checkpoint = bool(resumed and resumed.checkpoints().exist())
    saved, kept = _earlier_settings(record, given) if record else ({}, {})
    inherited: dict[str, Any] = {}
    if (origin := (kept | dict(given)).get("init_from", AUTO)) not in (AUTO, None):
        given = given.changed({"init_from": (origin := str(local_path(origin).absolute()))})
        if not has_checkpoint:
            inherited = network_settings(open_checkpoint(origin)[1], requested_spec(kept | dict(given)))
            kept = inherited | kept
    if given.get("teacher", AUTO) not in (AUTO, None):
        given = given.changed({"teacher": str(local_path(given["teacher"]).absolute())})
    if is_on_hub(given.get("eval_opponent")):  # so that the opponent stays the same, and needs no network
        given = given.changed({"eval_opponent": str(local_path(given["eval_opponent"]))})
    fixed = {name: value for name, value in {**kept, **given}.items() if value is not AUTO}
    if has_checkpoint:
        check_same_policies(fixed, saved)

    device = fixed.get("device", "cpu" if requested_spec(fixed).hogwild else AUTO)
    hardware, seed = find_hardware(device), fixed.get("seed", secrets.randbelow(2**31))
    if "env_wrappers" not in given:
        check_trusted(fixed.get("env_wrappers", ()))
    env_spec, found = _probe_env(fixed, "env" in given, seed)
    on_error.callback(env_spec.close)
    from_env: dict[str, Any] = {"env": env_spec.name, "native_vector_env": bool(env_spec.native)}
    if env_spec.protocol:
        from_env |= env_spec.protocol.settings()
    if tensor_env := env_spec.tensor_env:
        hardware = find_hardware(str(tensor_env.device))
        from_env |= _IN_ONE_PROCESS | dict.fromkeys(("num_envs", "num_envs_per_worker"), tensor_env.num_envs)
        from_env |= {"seed": seed, "device": hardware.device}
    game_defaults = zero_sum.zero_sum_defaults(fixed) if found.zero_sum and not record else {}
    kept = game_defaults | kept
    agent_spaces = list(found.agents.values()) or [found.spaces]
    as_it_is = not (env_spec.wrappers or env_spec.obs_keys)  # or else its guidance may not fit what is observed
    env = EnvTraits(_env_family(env_spec, agent_spaces), agent_spaces, guided=as_it_is and bool(env_spec.optional_info))
    local_ranks = rank.local_count if rank else 1

    def review_for(hardware: Hardware) -> Review:
        shared = dataclasses.replace(
            hardware, free_bytes=hardware.free_bytes // local_ranks, ranks=rank.count if rank else 1
        )
        return review_settings(given, saved, kept, from_env, env, *adjust_resources(shared, found.costs))

    review = review_for(hardware)
    may_choose = device is AUTO and hardware.device != "cpu" and not (tensor_env or rank)
    if may_choose and is_faster_on_cpu(review.config, agent_spaces):
        review = review_for(hardware := find_hardware("cpu"))
        review.notes.append("This network is small enough to train faster on the CPU. --device cuda uses the GPU.")

    with log.captured() as notes:
        config = with_usable_precision(review.config)
        prepare_fused_kernels(config)
        notes += review.notes
        _log_env_notes(config, found, env_spec, hardware)
        check_ranks(config, rank)
        eval_env_spec = _eval_env_spec(config, fixed, env_spec, found)
        policies, agent_policies = _plan_policies(config, env_spec, found, resumed)
        env_spec = env_spec.giving_info(policies[0].algorithm.spaces.info_shapes)
        for name, value in chosen(config).items():
            if saved and name not in LOCATION_SETTINGS and saved[name] not in (AUTO, value):
                logger.info(f"Changed {name} from {saved[name]} to {value}.")
        nbytes = check_resources(config, env_spec, policies, resumed, local_ranks)
        policies[0].algorithm.log_summary()
    check_open_files(config)
    evaluating = len(policies) * evaluation_envs(config) if config.eval_every_steps else 0
    check_shm(env_spec, (local_ranks * config.num_envs + evaluating) * max(len(env_spec.agents), 1))

    sources = review.sources | {
        name: "init_from" for name in inherited if not saved and review.sources[name] == "resume"
    }
    sources |= dict.fromkeys(game_defaults, zero_sum.SOURCE)
    if config.precision != review.config.precision:
        sources["precision"] = "rule: int16 is not available"
    was_auto = record["auto"] if record else settings_of(Config)
    given = review.given.changed(dict.fromkeys(review.repeated_defaults, AUTO))
    return Plan(
        config=config,
        env_spec=env_spec,
        eval_env_spec=eval_env_spec,
        env_family=env.family,
        auto=[name for name in settings_of(Config) if (given[name] is AUTO if name in given else name in was_auto)],
        policies=policies,
        agent_policies=agent_policies,
        notes=notes,
        sources=sources,
        costs=found.costs,
        shaping=found.shaping,
        nbytes=nbytes,
        rank=rank,
        review=review,
        run_id=record.get("run_id") if record else secrets.token_hex(8),
    )


def evaluation_envs(config: Config) -> int:
    """How many envs each policy's evaluator may build."""
    count = config.eval_num_envs or default_num_envs(config.num_envs, config.num_policies)
    return count if config.eval_frames else min(count, config.eval_episodes)


def _plan_policies(
    config: Config, env_spec: EnvSpec, found: Probe, resumed: RunFolder | None
) -> tuple[list[PolicyPlan], list[AgentPolicies]]:
    if found.reuses_env_object and (config.num_envs > found.costs.width or config.eval_every_steps):
        raise SettingsError(
            f"{env_spec.name} returns the same env object every time, so the run's envs would step one another. "
            "Build a new env inside the function, as in `lambda: MyEnv()`."
        )
    spaces = spaces_by_policy(config, found.named_agents) if env_spec.agents else [found.spaces] * config.num_policies
    if env_spec.tensor_env:
        agent_policies: list[AgentPolicies] = [(0,) * env_spec.tensor_env.agents] * config.num_envs
    else:
        agent_policies = assign_policies(config, list(found.named_agents), env_spec.vector_width or 1)
    check_env_spec(config, env_spec, spaces)
    check_opponent(config, env_spec, found)
    check_layers(config)
    agents = agent_counts(agent_policies)
    infos = {**found.info_shapes, **env_spec.optional_info}
    plans = [plan_policy(config, i, agents[i], x, env_spec, resumed, infos) for i, x in enumerate(spaces)]
    return plans, agent_policies


def _earlier_settings(record: Record, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The recorded settings, and the subset that a resume keeps."""
    if isinstance(env := given.get("env"), str) and env.rpartition(":")[0].endswith(".py"):
        user_code.load(env.rpartition(":")[0])  # it may register the run's encoder
    saved = recorded_settings(record)
    if "env" not in given and record["task_source"] == "code" and not refers_to_code(record["env"]):
        plugins.find("env", record["env"], record.get("plugin"))
    kept = kept_on_resume(saved, record["auto"], given)
    return saved, {name: value for name, value in kept.items() if name not in LOCATION_SETTINGS}


def _probe_env(settings: Mapping[str, Any], env_was_given: bool, seed: int) -> tuple[EnvSpec, Probe]:
    watchdog = Watchdog((defaults(Config) | dict(settings))["stall_timeout_sec"])
    watchdog.detector.name = "The first env"
    with closing(watchdog), watchdog.watching(starting=True):
        env_spec = _find_env(settings, env_was_given)
        check_shm(env_spec, 1)
        render_mode = "rgb_array" if settings.get("eval_video") and env_spec.source == "code" else None
        options = TensorOptions(settings.get("num_envs"), settings.get("device"), seed, render_mode)
        found = probe(env_spec, trial=True, options=options)
        if env_spec.wrappers and (offered := env_spec.optional_info):  # a wrapper may drop or reshape these entries
            shapes = probe(env_spec.giving_info(offered)).info_shapes
            env_spec = dataclasses.replace(env_spec, optional_info={x: shapes[x] for x in offered if x in shapes})
    wanted = settings.get("native_vector_env", AUTO)
    if wanted is True and not (env_spec.native or found.vector_width):
        qualifier = " that takes --env_kwargs" if env_spec.kwargs else ""
        qualifier = " that takes --env_wrappers" if env_spec.wrappers else qualifier
        raise SettingsError(
            f"{env_spec.name} has no native vector env{qualifier}. "
            "Leave out --native_vector_env, or return a vector env from a factory."
        )
    native = env_spec.native if wanted else None
    return dataclasses.replace(found.completed(env_spec), native=native), found


def _eval_env_spec(config: Config, settings: Mapping[str, Any], env_spec: EnvSpec, found: Probe) -> EnvSpec:
    if not (config.eval_every_steps and config.eval_env_kwargs):
        return env_spec
    if env_spec.tensor_env:
        raise SettingsError(
            f"{env_spec.name} is a tensor env, which is built once, for training and evaluation. "
            "Leave out --eval_env_kwargs, and pass it to `asyncrl evaluate` afterwards."
        )
    changed = {"env_kwargs": config.env_kwargs | config.eval_env_kwargs, "native_vector_env": False}
    with blaming_eval_env_kwargs():
        eval_spec, eval_found = _probe_env({**settings, **changed}, True, config.seed)
    check_same_interface(eval_found, found)
    return eval_spec


def _find_env(settings: Mapping[str, Any], env_was_given: bool) -> EnvSpec:
    if "env" not in settings:
        raise SettingsError("Name an env, as in --env doom_battle. `asyncrl list` shows the built-in tasks.")
    env = settings["env"]
    if not env_was_given and (refers_to_code(env) or kwargs_may_name_code(settings)):
        raise UntrustedEnvError(env)
    if isinstance(env, str) and named_protocol(env):  # a preset may set the size of the frames
        settings = ResolvedSettings(settings, "atari")
    else:  # the review refuses those that the user wrote
        settings = {name: value for name, value in settings.items() if not name.startswith("atari_")}
    return find_env_spec(env, settings.get("env_kwargs", {}), settings)


def _env_family(env_spec: EnvSpec, spaces: list[Spaces]) -> EnvFamily:
    if env_spec.source == "doom" or env_spec.source == "atari":
        return env_spec.source
    if any(each.has_images for each in spaces):
        return "pixels"
    return "continuous" if any(each.continuous_size for each in spaces) else "discrete"


def _log_env_notes(c: Config, found: Probe, env_spec: EnvSpec, hardware: Hardware) -> None:
    costs = found.costs
    if any(spaces.masked for spaces in (found.spaces, *found.agents.values())):
        logger.info("Found an action mask. Only legal actions are taken, and policy.act needs the mask too.")
    if (
        env_spec.tensor_env
        and not (c.obs_keys or c.critic_obs_keys)
        and env_spec.tensor_env.observation_space != found.spaces.observation_space
    ):
        logger.info(
            f"The policy sees only {found.spaces.obs_leaves[-1].name.partition(']')[0]}], and not the env's privileged "
            "observations. --obs_keys chooses others."
        )
    if any(wrapper.name == "NormalizeObservation" for wrapper in env_spec.wrappers):
        logger.warning(
            "NormalizeObservation's statistics are not saved, so an evaluation starts them afresh. "
            "Leave it out: the network standardises its inputs itself."
        )
    if found.left_out:
        logger.info(f"Leaving out {listed(found.left_out)}: the network cannot read text.")
    if found.normalizes_rewards:
        logger.info("A wrapper normalises this env's rewards. Scores are the returns before that wrapper.")
    if c.num_envs * costs.nbytes > hardware.free_bytes and not env_spec.env_bytes:
        logger.info(  # not a refusal, since the first env's cost includes its imports
            f"One env took {costs.nbytes / 2**20:,.0f} MiB, and {hardware.free_bytes / 2**20:,.0f} MiB is free. "
            f"If {c.num_envs} do not fit, lower --num_envs."
        )
