"""Checks that a run fits in the machine's memory, /dev/shm and open files, made before any worker starts."""

import itertools
import resource
import shutil
from collections import Counter
from pathlib import Path

import psutil

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.envs.spec import EnvSpec
from asyncrl.models.model import Model
from asyncrl.runner.policy_plan import PolicyPlan
from asyncrl.runs.folder import RunFolder
from asyncrl.shared_mem.slots import SLOTS_PER_GROUP
from asyncrl.system import machine

_PROCESS_BYTES = {"torch": 180 << 20, "plain": 40 << 20}
_LEARNER_COPIES = 6  # weights, gradient, two moments, target, snapshot
_FILES_PER_WORKER, _OTHER_FILES = 11, 32


def check_layers(config: Config) -> None:
    """Refuse layers that are far too large, before building them takes all the memory."""
    layers = ("encoder_conv_mlp_layers", "encoder_mlp_layers", "q_head_layers")
    weights = {name: sum(a * b for a, b in itertools.pairwise(getattr(config, name))) for name in layers}
    weights["rnn_size"] = 3 * config.rnn_size**2 if config.use_rnn or config.match_rnn_parameters else 0
    name, available = max(weights, key=weights.__getitem__), machine.available_memory()
    if (needed := 4 * weights[name] * (1 + (_LEARNER_COPIES if config.device == "cpu" else 2))) > available:
        raise SettingsError(
            f"--{name}={getattr(config, name)} needs over {needed / 2**30:,.1f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB is free. Use smaller layers."
        )


def check_resources(
    c: Config, env_spec: EnvSpec, policies: list[PolicyPlan], resumed: RunFolder | None, local_ranks: int
) -> int:
    """Refuse a run whose main allocations cannot fit, or else return their size in bytes. A user's env is not counted.

    `local_ranks` is the number of ranks on this machine.
    """
    models = [policy.algorithm.empty_model() for policy in policies]
    needs = sum(
        (Counter(_memory_needs(policy, model, env_spec)) for policy, model in zip(policies, models, strict=True)),
        Counter[str](),
    )
    if not c.serial_mode:
        central = c.policy_workers_per_policy if c.inference == "central" else 0
        workers = c.num_workers * _PROCESS_BYTES["plain" if central else "torch"]
        needs["processes (lower --num_workers)"] = workers + c.num_policies * (1 + central) * _PROCESS_BYTES["torch"]
    needed, available = needs.total(), machine.available_memory() // local_ranks
    if needed > available:
        [(largest, size)] = needs.most_common(1)
        message = (
            f"This run needs about {needed / 2**30:,.1f} GiB of memory, and {available / 2**30:,.1f} GiB is free. "
            f"The largest part, {size / 2**30:,.1f} GiB, is {largest}."
        )
        if c.num_policies > 1:
            message += f" That is for {c.num_policies} policies."
        if local_ranks > 1:
            message += f" That is for each of this machine's {local_ranks} ranks."
        raise SettingsError(message)
    # A new run has no folder yet, but will be on the same disk as this one.
    folder = resumed or RunFolder.named(c.train_dir, c.experiment or "new")
    for i, (policy, model) in enumerate(zip(policies, models, strict=True)):
        policy.algorithm.check_resources(
            model, (available - needed) // len(policies), folder.of_policy(i).replay, bool(resumed)
        )
    return needed + sum(policy.algorithm.data_bytes(model) for policy, model in zip(policies, models, strict=True))


def _memory_needs(policy: PolicyPlan, model: Model, env_spec: EnvSpec) -> dict[str, int]:
    algorithm, c = policy.algorithm, policy.algorithm.config
    timestep_bytes = sum(field.nbytes for field in policy.fields.values())
    actors = c.num_workers if c.inference == "local" else c.policy_workers_per_policy
    on_host = c.device == "cpu"
    learners = c.num_workers if algorithm.hogwild else 1
    batch = min(c.largest_batch_size, algorithm.max_timesteps())
    env_bytes = env_spec.env_bytes + SLOTS_PER_GROUP * (c.rollout + 1) * timestep_bytes
    if on_host:
        batch_bytes = algorithm.max_timesteps() * timestep_bytes + 4 * batch * model.floats_per_timestep()
    else:
        batch_bytes = batch * timestep_bytes
    copies = learners * (_LEARNER_COPIES if on_host else 2) + actors
    return {
        "envs and their trajectories (lower --num_envs or --rollout)": c.num_envs * env_bytes,
        "batches (lower --batch_size or --circular_buffer_size)": learners * batch_bytes,
        "copies of the network (use smaller layers)": 4 * policy.parameters * copies,
    }


def check_shm(env_spec: EnvSpec, envs: int) -> None:
    """Refuse a /dev/shm that is too small: an engine would die of a bus error. asyncrl's buffers do not use it."""
    if env_spec.shm_bytes and (shm := Path("/dev/shm")).is_dir():
        needed, free = envs * env_spec.shm_bytes, shutil.disk_usage(shm).free
        if needed > free:
            raise SettingsError(
                f"Each engine needs {env_spec.shm_bytes / 2**20:.2f} MiB in {shm}, "
                f"so {envs} need {needed / 2**20:,.2f}, and {free / 2**20:,.2f} is free. "
                "Enlarge it (docker run --shm-size), or lower --num_envs."
            )


def check_open_files(config: Config) -> None:
    """Raise the limit on open files if the workers need it, and refuse the run if that is not allowed."""
    workers = config.num_workers + config.num_policies * (config.policy_workers_per_policy + 2)
    receivers = config.num_policies + 1 if config.self_play == "pool" else config.num_policies
    links = config.num_workers * (receivers - 1)
    needed = psutil.Process().num_fds() + _OTHER_FILES + _FILES_PER_WORKER * workers + 2 * links
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise SettingsError(
            f"This run needs {needed} open files, and the limit is {hard}. Raise `ulimit -n` or lower --num_workers."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
