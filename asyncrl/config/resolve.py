"""From what the user gave to a whole, consistent Config."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.presets import Kind, Settings, preset_settings
from asyncrl.config.settings import LIMITS, Config
from asyncrl.errors import refuse

_FEW_CORES = 4
_MIN_ENVS_PER_WORKER = 8
_MAX_BATCH_GROWTH = 8
_MIN_TARGET_PERIOD = 8


@dataclass(frozen=True)
class Hardware:
    """What the choice of settings needs to know of the machine. `bf16` is true if the device has it natively."""

    cores: int
    device: str
    bf16: bool


def carry_over(saved: Mapping[str, Any], was_auto: list[str], given: Mapping[str, Any]) -> Settings:
    """The saved settings that a resume keeps. Those that depend on the machine or on a changed setting go."""
    afresh = {"device", "precision", "inference", "num_workers", "learner_threads"}
    follows = {
        "appo_form": ["with_vtrace", "kl_target"],
        "num_epochs": ["target_update_every"],
        "circular_buffer_size": ["target_update_every"],
        "kl_loss_coeff": ["use_kl_loss"],
        "kl_target": ["use_kl_loss"],
        **dict.fromkeys(LIMITS, LIMITS),
    }
    for name, value in given.items():
        if value != saved.get(name):
            afresh.update(follows.get(name, ()))
    dropped = (afresh & set(was_auto)) | {"num_envs_per_worker", *given}
    return {name: value for name, value in saved.items() if name not in dropped}


def resolve(given: Mapping[str, Any], kept: Mapping[str, Any], kind: Kind, hardware: Hardware) -> Config:
    """Later wins: defaults, preset, what a resume kept, what the user gave. The rest is worked out."""
    fixed = {name: value for name, value in {**kept, **given}.items() if value is not AUTO}
    preset = preset_settings(fixed.get("preset"), kind)
    if any(fixed.get(limit) is not None for limit in LIMITS):
        del preset["train_for_steps"]
    if "learning_rate" in fixed and isinstance(preset.get("lr_schedule"), tuple):
        del preset["lr_schedule"]
    s = defaults(Config) | preset | fixed
    usual_envs = preset.get("num_envs", defaults(Config)["num_envs"])

    images = kind in ("doom", "pixels")
    s["device"] = hardware.device
    _choose(s, "seed", secrets.randbelow(2**31))
    _choose(s, "precision", "bf16" if images and hardware.bf16 else "fp32")
    _choose(s, "inference", "local" if hardware.device == "cpu" else "central")
    _choose_workers(s, fixed, hardware)
    _choose(s, "learner_threads", _learner_threads(s, hardware) if images else 1)
    if "batch_size" not in fixed and not s["preset"]:
        # More envs fill more batches at a time, which would age the data. Larger batches keep the lag as it is.
        s["batch_size"] *= min(max(s["num_envs"] // usual_envs, 1), _MAX_BATCH_GROWTH)
    _fit_batch_to_rollout(s, fixed)
    _choose_appo(s, given)
    config = Config(**s)
    refuse(_problems(config, given, kind))
    return config


def _choose(s: Settings, name: str, value: Any) -> None:
    if s[name] is AUTO:
        s[name] = value


def _choose_workers(s: Settings, fixed: Mapping[str, Any], hardware: Hardware) -> None:
    if s["serial_mode"]:
        most = 1
    elif hardware.device != "cpu":
        most = max(hardware.cores - 1 - s["policy_workers_per_policy"], 1)
    else:
        # A CPU learner is about half of the work. With few cores it has none to itself, and fills the gaps.
        most = hardware.cores if hardware.cores <= _FEW_CORES else (hardware.cores + 1) // 2

    total_is_set = "num_envs" in fixed or s["preset"] is not None
    if s["num_envs_per_worker"] is not AUTO:
        _choose(s, "num_workers", max(s["num_envs"] // s["num_envs_per_worker"], 1) if total_is_set else most)
        s["num_envs"] = s["num_workers"] * s["num_envs_per_worker"]
    elif total_is_set:
        _choose(s, "num_workers", min(most, s["num_envs"]))
    else:
        _choose(s, "num_workers", most)
        s["num_envs"] = s["num_workers"] * max(s["num_envs"] // s["num_workers"], _MIN_ENVS_PER_WORKER)
    s["num_envs_per_worker"] = -(-s["num_envs"] // s["num_workers"])


def _learner_threads(s: Settings, hardware: Hardware) -> int:
    if hardware.device != "cpu":
        return 1
    most_of_the_work = s["serial_mode"] or s["num_epochs"] > 1
    return hardware.cores if most_of_the_work else max(hardware.cores - s["num_workers"], 1)


def _fit_batch_to_rollout(s: Settings, fixed: Mapping[str, Any]) -> None:
    if "batch_size" not in fixed:
        s["batch_size"] = max(round(s["batch_size"] / s["rollout"]), 1) * s["rollout"]
    elif "rollout" not in fixed:
        shorter = range(s["rollout"], s["rollout"] // 4, -1)
        s["rollout"] = next(
            (rows for rows in shorter if s["batch_size"] % rows == 0), min(s["rollout"], s["batch_size"])
        )


def _choose_appo(s: Settings, given: Mapping[str, Any]) -> None:
    impact = s["appo_form"] == "impact"
    _choose(s, "with_vtrace", impact)
    _choose(s, "use_kl_loss", any(given.get(name, AUTO) not in (AUTO, 0) for name in ("kl_loss_coeff", "kl_target")))
    _choose(s, "kl_target", 0.01 if impact else 0.0)
    _choose(s, "target_update_every", max(s["circular_buffer_size"] * s["num_epochs"], _MIN_TARGET_PERIOD))


def _problems(c: Config, given: Mapping[str, Any], kind: Kind) -> list[str]:
    problems = []
    if c.batch_size % c.rollout:
        fitting = max(round(c.batch_size / c.rollout), 1) * c.rollout
        problems.append(f"--batch_size={c.batch_size} must be a multiple of --rollout={c.rollout}, such as {fitting}.")
    if given.get("num_envs", AUTO) not in (AUTO, c.num_envs):
        problems.append(
            f"--num_envs={given['num_envs']} is not {c.num_workers} workers times "
            f"--num_envs_per_worker={c.num_envs_per_worker}. Give only one of the two."
        )
    if c.num_workers > c.num_envs:
        problems.append(
            f"--num_workers={c.num_workers} is more than the {c.num_envs} envs. Lower it or raise --num_envs."
        )
    if c.exploration_loss == "symmetric_kl" and kind == "continuous":
        problems.append("--exploration_loss=symmetric_kl needs discrete actions. Use entropy.")
    if c.lr_schedule == "linear_decay" and given.get("lr_schedule") == "linear_decay" and not has_horizon(c):
        problems.append(
            "--lr_schedule=linear_decay needs an end to decay towards. "
            "Add --train_for_steps, --train_for_frames or --train_for_seconds."
        )
    return problems


def has_horizon(config: Config) -> bool:
    return any((config.train_for_steps, config.train_for_frames, config.train_for_seconds))
