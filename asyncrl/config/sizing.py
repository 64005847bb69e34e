"""How many workers, envs, threads and rows a run gets, where the user has not said."""

import math
from collections.abc import Mapping
from typing import Any

from asyncrl.config.context import EnvCosts, Hardware, Settings
from asyncrl.config.fields import AUTO, choose, defaults
from asyncrl.config.q_settings import REPLAY_ALGORITHMS
from asyncrl.config.settings import Config, family

_FEW_CORES = 4
_MIN_ENVS_PER_WORKER = 8
_MAX_BATCH_GROWTH = 8
_TRAJECTORY_SEC = 5.0
_SHORT_ROLLOUT = 8
_DEAR_STEP_SEC = 3e-3
_ROWS_PER_THREAD = 8
_LIGHT_REPLAY_RATIO = 4
_CHEAP_STEP_SEC, _MAX_CHEAP_WORKERS = 1e-3, 8


def choose_sizes(s: Settings, fixed: Mapping[str, Any], hardware: Hardware, costs: EnvCosts, images: bool) -> None:
    """Fill in `s`. `fixed` is what the user chose, now or before a resume."""
    # A run that repeats from its seed must not depend on a measurement.
    if s["serial_mode"] or not s["async_rl"] or s["preset"]:
        costs = EnvCosts(costs.width, agents=costs.agents)
    slow = costs.step_seconds * s["rollout"] > _TRAJECTORY_SEC
    replays = s["algo"] in REPLAY_ALGORITHMS  # its batch and its sequences have nothing to do with the machine
    if slow and not replays and "rollout" not in fixed and "batch_size" not in fixed:
        s["rollout"] = min(s["rollout"], _SHORT_ROLLOUT)
    if "num_envs" not in fixed:  # each policy gets as many agents as it would alone
        s["num_envs"] = math.ceil(s["num_envs"] * s["num_policies"] / max(costs.agents, 1))
    _choose_workers(s, fixed, hardware, costs, cheap=not images and costs.step_seconds < _CHEAP_STEP_SEC)
    choose(s, "learner_threads", max(_learner_threads(s, hardware) // s["num_policies"], 1) if images else 1)

    agents = columns(s, costs, s["num_envs"])
    one_round = agents * s["rollout"]
    if s["algo"] == "a3c":
        s["batch_size"] = columns(s, costs, s["num_envs_per_worker"]) * s["rollout"]
    elif s["algo"] == "a2c":
        s["batch_size"] = one_round
    elif "batch_size" not in fixed and not s["preset"] and not replays:
        # More envs fill more batches at a time, which would age the data. Larger batches keep the lag as it is.
        # A large batch of images takes much memory, so there it follows only the machine.
        envs = min(agents, _MIN_ENVS_PER_WORKER * s["num_workers"]) if images else agents
        s["batch_size"] *= min(max(envs // defaults(Config)["num_envs"], 1), _MAX_BATCH_GROWTH)
        if costs.step_seconds * s["batch_size"] / s["num_workers"] > _TRAJECTORY_SEC:
            s["batch_size"] = min(s["batch_size"], one_round)
    if family(s["algo"]) in ("appo", "impala"):
        _fit_batch_to_rollout(s, fixed)


def columns(s: Settings, costs: EnvCosts, envs: int) -> int:
    """About how many agents one policy plays in that many envs."""
    return max(envs * max(costs.agents, 1) // s["num_policies"], 1)


def _choose_workers(s: Settings, fixed: Mapping[str, Any], hardware: Hardware, costs: EnvCosts, cheap: bool) -> None:
    most = _most_workers(s, hardware, costs.step_seconds)
    if "num_workers" not in fixed and s["num_workers"] is not AUTO:  # a preset's count holds if there are envs for it
        most, s["num_workers"] = s["num_workers"], AUTO
    width = costs.width
    total_is_set = "num_envs" in fixed or s["preset"] is not None
    if s["num_envs_per_worker"] is not AUTO:
        each = _round_up(s["num_envs_per_worker"], width)
        choose(s, "num_workers", max(s["num_envs"] // each, 1) if total_is_set else most)
        s["num_envs"] = s["num_workers"] * each
    elif total_is_set:
        s["num_envs"] = _round_up(s["num_envs"], width)
        choose(s, "num_workers", min(most, s["num_envs"] // width))
    else:
        fitting = max(hardware.free_bytes // 2 // max(costs.nbytes * width, 1), 1) * width
        # More copies of a cheap env would spend the default budget in fewer updates, and save little time.
        choose(s, "num_workers", min(most, fitting // width, _MAX_CHEAP_WORKERS if cheap else most))
        least = 1 if cheap else math.ceil(_MIN_ENVS_PER_WORKER / max(costs.agents, 1))
        each = min(max(s["num_envs"] // s["num_workers"], least), fitting // s["num_workers"])
        while each > 1 and each * s["rollout"] * costs.step_seconds > _TRAJECTORY_SEC:
            each //= 2
        s["num_envs"] = s["num_workers"] * max(each // width, 1) * width
    s["num_envs_per_worker"] = _round_up(-(-s["num_envs"] // s["num_workers"]), width)


def _most_workers(s: Settings, hardware: Hardware, step_seconds: float) -> int:
    if s["serial_mode"]:
        return 1
    if hardware.device != "cpu":
        return max(hardware.cores - 1 - s["policy_workers_per_policy"], 1)
    if s["algo"] in REPLAY_ALGORITHMS and step_seconds < _DEAR_STEP_SEC:  # the learner is most of the work
        return max(round(hardware.cores / (1 + max(s["replay_ratio"], 1))), 1)
    # A learner that trains while they sample is about half of the work. With few cores, it fills the gaps.
    beside_a_learner = s["async_rl"] and s["algo"] != "a3c" and hardware.cores > _FEW_CORES
    return (hardware.cores + 1) // 2 if beside_a_learner else hardware.cores


def _learner_threads(s: Settings, hardware: Hardware) -> int:
    if hardware.device != "cpu" or s["algo"] == "a3c":
        return 1
    # A thread that shares a core with a busy worker holds all the others up.
    small = s["encoder_conv_architecture"] == "convnet_small" and not s["encoder"]
    if replays := s["algo"] in REPLAY_ALGORITHMS:
        workers_wait = not small or s["replay_ratio"] > _LIGHT_REPLAY_RATIO
    else:
        workers_wait = s["num_epochs"] > (2 if small else 1)
    has_every_core = s["serial_mode"] or not s["async_rl"] or workers_wait
    threads = hardware.cores if has_every_core else hardware.cores - s["num_workers"]
    return max(min(threads, s["batch_size"] // _ROWS_PER_THREAD) if replays else threads, 1)


def _fit_batch_to_rollout(s: Settings, fixed: Mapping[str, Any]) -> None:
    if "batch_size" not in fixed:
        s["batch_size"] = max(round(s["batch_size"] / s["rollout"]), 1) * s["rollout"]
    elif "rollout" not in fixed:
        shorter = range(s["rollout"], s["rollout"] // 4, -1)
        s["rollout"] = next(
            (rows for rows in shorter if s["batch_size"] % rows == 0), min(s["rollout"], s["batch_size"])
        )


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
