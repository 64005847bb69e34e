"""From what the user gave to a whole, consistent Config."""

import dataclasses
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.config.context import IMAGE_FAMILIES, EnvCosts, EnvFamily, Hardware, Settings
from asyncrl.config.fields import AUTO, choose, defaults
from asyncrl.config.policy_settings import choose_policies, policy_problems
from asyncrl.config.presets import preset_settings
from asyncrl.config.q_presets import FOLLOW_THE_LIMIT
from asyncrl.config.q_rules import choose_q_settings, q_problems
from asyncrl.config.q_settings import Q_ALGORITHMS
from asyncrl.config.settings import LIMITS, Config
from asyncrl.config.sizing import choose_sizes, columns
from asyncrl.config.units import choose_units
from asyncrl.core.errors import SettingsError, refuse
from asyncrl.core.seeds import derive_seed

_MIN_TARGET_PERIOD = 8
_ENVS_FOR_FIXED_POINT = 128  # with fewer, a small network is mostly Python
_UNPADDED = ("convnet_small", "convnet_simple", "convnet_atari", "convnet_a3c", "convnet_data_efficient")
_SYNCHRONOUS = {"ppo": "appo", "a2c": "impala", "pqn": "dqn"}
"""Each algorithm that needs lock step, and its asynchronous relative."""

SET_BY_THE_ENVS_NAME = ("atari_sticky_actions", "atari_noop_max", "atari_flicker")


def carry_over(saved: Mapping[str, Any], was_auto: list[str], given: Mapping[str, Any]) -> Settings:
    """The saved settings that a resume keeps. Those that depend on the machine or on a changed setting go."""
    for name in ("algo", "preset"):  # the saved values of all the others were chosen for these
        wanted = given.get(name, saved[name])
        if (defaults(Config)[name] if wanted is AUTO else wanted) != saved[name]:
            raise SettingsError(
                f"--{name}={wanted} does not fit this experiment, which was started with {saved[name] or 'none'}. "
                "Leave it out to resume, or start another --experiment. --init_from carries the weights over."
            )
    afresh = {"device", "precision", "inference", "num_workers", "learner_threads", "native_vector_env"}
    if saved["algo"] in ("a2c", "a3c"):
        afresh.add("batch_size")
    follows = {
        "env": SET_BY_THE_ENVS_NAME,
        **dict.fromkeys(("atari_sticky_actions", "env_kwargs"), ("atari_noop_max",)),
        "sequence_length": ["sequence_overlap", "batch_size"],
        **dict.fromkeys(("epsilon_start", "epsilon_final"), ("epsilon_ladder",)),
        "learning_rate": ["lr_schedule"],
        "appo_form": ["with_vtrace", "kl_target"],
        "num_epochs": ["target_update_every"],
        "circular_buffer_size": ["target_update_every"],
        "kl_loss_coeff": ["use_kl_loss"],
        "kl_target": ["use_kl_loss"],
        **dict.fromkeys(LIMITS, (*LIMITS, *FOLLOW_THE_LIMIT)),
    }
    for name, value in given.items():
        if value != saved.get(name):
            afresh.update(follows.get(name, ()))
    dropped = (afresh & set(was_auto)) | {"num_envs_per_worker", *given}
    return {name: value for name, value in saved.items() if name not in dropped}


def with_preset(fixed: Mapping[str, Any], kind: EnvFamily) -> Settings:
    """Later wins: the plain defaults, the preset or the tuned settings, what is fixed."""
    base = defaults(Config)
    preset = preset_settings(fixed.get("preset"), fixed.get("algo", base["algo"]), kind, fixed.get("use_rnn"))
    if any(fixed.get(limit) is not None for limit in LIMITS):
        del preset["train_for_steps"]
    if "learning_rate" in fixed and isinstance(preset.get("lr_schedule"), tuple):
        del preset["lr_schedule"]
    settings = base | preset | dict(fixed)
    if "lr_schedule" not in fixed and settings["lr_schedule"] == "linear_decay" and not _has_horizon(settings):
        settings["lr_schedule"] = "constant"
    return settings


def _fastest_precision(s: Settings, hardware: Hardware, costs: EnvCosts, images: bool) -> str:
    if not images:
        return "int16" if hardware.int16 and columns(s, costs, s["num_envs"]) >= _ENVS_FOR_FIXED_POINT else "fp32"
    if not hardware.bf16:
        return "int16" if hardware.int16 else "fp32"
    # These leave much of the network in fp32, and bf16 leaves none.
    unfit = s["encoder"] or s["layer_norm"] or s["encoder_conv_architecture"] not in _UNPADDED
    partly = unfit or s["algo"] in (*Q_ALGORITHMS, "a3c") or s["learner_threads"] > 1
    return "int16" if hardware.int16 and not partly else "bf16"


def _has_horizon(settings: Mapping[str, Any]) -> bool:
    return any(settings[limit] for limit in LIMITS if limit != "stop_at_score")


def resolve(
    given: Mapping[str, Any], kept: Mapping[str, Any], kind: EnvFamily, hardware: Hardware, costs: EnvCosts = EnvCosts()
) -> Config:
    """`choose_settings`, with a refusal of settings that do not go together."""
    config = choose_settings(given, kept, kind, hardware, costs)
    problems = list(q_problems(config)) if config.algo in Q_ALGORITHMS else []
    refuse([*problems, *_size_problems(config, given, costs.width), *_algorithm_problems(config, given)])
    return config


def choose_settings(
    given: Mapping[str, Any], kept: Mapping[str, Any], kind: EnvFamily, hardware: Hardware, costs: EnvCosts
) -> Config:
    """What the user gave wins over what a resume kept. The rest is worked out."""
    fixed = {name: value for name, value in {**kept, **given}.items() if value is not AUTO}
    s = with_preset(fixed, kind)
    images = kind in IMAGE_FAMILIES
    s["device"] = hardware.device
    choose(s, "seed", secrets.randbelow(2**31))
    choose(s, "inference", "local" if hardware.device == "cpu" else "central")
    choose(s, "async_rl", s["algo"] not in _SYNCHRONOUS)
    choose(s, "native_vector_env", False)
    choose_policies(s)
    choose_units(s, fixed, kind)
    refuse(list(policy_problems(s, costs.agents > 0)))
    if s["algo"] in Q_ALGORITHMS:
        choose_q_settings(s, fixed, kind, hardware.ranks)
    choose_sizes(s, fixed, hardware, costs, images)
    choose(s, "precision", _fastest_precision(s, hardware, costs, images))
    _choose_loss(s, given, fixed)
    return Config(**s)


def for_policy(config: Config, policy: int, agents: int) -> Config:
    """The settings as one policy's algorithm sees them: its envs are the agents that it plays."""
    seed = derive_seed(config.seed, "policy", policy) if policy else config.seed
    batch_size = agents * config.rollout if config.algo == "a2c" else config.batch_size
    return dataclasses.replace(config, num_envs=agents, seed=seed, batch_size=batch_size)


def _choose_loss(s: Settings, given: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    if s["algo"] == "appo" and s["preset"] == "reference":  # these two flags then mean what they do in Sample Factory
        if given.get("kl_loss_coeff", AUTO) is not AUTO and "kl_target" not in fixed:
            s["kl_target"] = 0.0
        if given.get("with_vtrace") is True and "gae_lambda" not in fixed:
            s["gae_lambda"] = 1.0
    impact = s["algo"] == "appo" and s["appo_form"] == "impact"
    choose(s, "with_vtrace", impact or s["algo"] == "impala")
    choose(s, "use_kl_loss", any(given.get(name, AUTO) not in (AUTO, 0) for name in ("kl_loss_coeff", "kl_target")))
    choose(s, "kl_target", 0.01 if impact else 0.0)
    shortest = 1 if impact and s["preset"] == "reference" else _MIN_TARGET_PERIOD
    choose(s, "target_update_every", max(s["circular_buffer_size"] * s["num_epochs"], shortest))


def _size_problems(c: Config, given: Mapping[str, Any], width: int) -> list[str]:
    problems = []
    if c.batch_size % c.rollout and c.algo != "ppo" and c.algo not in Q_ALGORITHMS:
        fitting = max(round(c.batch_size / c.rollout), 1) * c.rollout
        problems.append(f"--batch_size={c.batch_size} must be a multiple of --rollout={c.rollout}, such as {fitting}.")
    if given.get("num_envs", AUTO) is not AUTO and not 0 <= c.num_envs - given["num_envs"] < width:
        problems.append(
            f"--num_envs={given['num_envs']} is not {c.num_workers} workers times "
            f"--num_envs_per_worker={c.num_envs_per_worker}. Give only one of the two."
        )
    if c.num_workers > c.num_envs // width:
        envs = f"{c.num_envs} envs" if width == 1 else f"{c.num_envs // width} vector envs of {width}"
        problems.append(f"--num_workers={c.num_workers} is more than the {envs}. Lower it or raise --num_envs.")
    return problems


def _algorithm_problems(c: Config, given: Mapping[str, Any]) -> Iterator[str]:
    if c.algo in _SYNCHRONOUS and c.async_rl:
        yield f"{c.algo} is synchronous, so --async_rl must be off. Or use --algo {_SYNCHRONOUS[c.algo]}."
    if c.algo == "a3c" and not c.async_rl:
        yield "a3c is asynchronous, so --async_rl must be on. Or use --algo a2c."
    if c.algo == "a3c" and (c.device != "cpu" or c.inference != "local"):
        yield (
            "Each a3c replica acts and trains on a CPU core. Leave out --device and --inference, or use --algo impala."
        )
    if given.get("lr_schedule") == "linear_decay" and not _has_horizon(vars(c)):
        yield (
            "--lr_schedule=linear_decay needs an end to decay towards. "
            "Add --train_for_steps, --train_for_frames or --train_for_seconds."
        )
    if c.wide_aspect_ratio:
        yield "Doom is drawn at 4:3 only. Leave out --wide_aspect_ratio."
