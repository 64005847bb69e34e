"""Checks of the machine and the task, made before any worker starts."""

import dataclasses
import itertools
import resource
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from asyncrl import machine, plugins, user_code
from asyncrl.config.fields import AUTO
from asyncrl.config.kinds import Hardware
from asyncrl.config.settings import Config
from asyncrl.envs.task import Task
from asyncrl.errors import SettingsError
from asyncrl.learners.base import Algorithm
from asyncrl.models.kernels import why_unavailable
from asyncrl.models.model import Model
from asyncrl.playing.watching import check_renders
from asyncrl.runner.wandb_log import check_wandb
from asyncrl.shared_mem.slots import SLOTS_PER_GROUP
from asyncrl.spaces import Spaces
from asyncrl.trajectory import Column

_PROCESS_BYTES = {"torch": 180 << 20, "plain": 40 << 20}
_LEARNER_COPIES = 6  # weights, gradient, two moments, target, snapshot
_FILES_PER_WORKER, _OTHER_FILES = 11, 32


def find_hardware(device: str) -> Hardware:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is AUTO:
        device = "cuda" if gpus else "cpu"
    bf16 = device == "cpu" and machine.cpu_has_bf16()
    if device.startswith("cuda"):
        if int(device.partition(":")[2] or 0) >= gpus:
            found = f"only {gpus} GPUs, counted from 0" if gpus else "no GPU"
            raise SettingsError(f"--device={device}: PyTorch {torch.__version__} finds {found}. Use --device=auto.")
        bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    elif device == "mps" and not torch.backends.mps.is_available():
        raise SettingsError("--device=mps: PyTorch finds no Apple GPU. Use --device=auto.")
    flags = machine.cpu_flags()  # with AVX-512, floats go as many to a cycle as AVX2's integers do
    int16 = device == "cpu" and "avx2" in flags and "avx512f" not in flags
    return Hardware(machine.usable_cores(), device, bf16, machine.available_memory(), int16)


def with_usable_precision(config: Config, say: Callable[[str], None]) -> Config:
    if config.precision == "int16" and (why := why_unavailable() if config.device == "cpu" else "it is for CPUs"):
        say(f"Using precision=fp32, not the faster int16: {why}.")
        return dataclasses.replace(config, precision="fp32")
    return config


def check_task(config: Config, task: Task, spaces: Spaces) -> None:
    if config.exploration_loss == "symmetric_kl" and not spaces.action_choices:
        raise SettingsError("--exploration_loss=symmetric_kl needs discrete actions. Use entropy.")
    if config.env_frameskip not in (None, task.frame_skip):
        raise SettingsError(f"{task.name} has a frame skip of {task.frame_skip}. Leave out --env_frameskip.")
    if config.with_wandb:
        check_wandb()
    if config.eval_video:
        check_renders(task)
    parts = plugins.parts_of(config.algo, config.encoder).values()
    travellers = {task.name: task} | {name: part for own in parts for name, part in own.items()}
    for name, traveller in travellers.items() if not config.serial_mode else ():
        try:
            user_code.seal(traveller)
        except Exception as error:
            raise SettingsError(
                f"{name} cannot be sent to the workers: {error}. "
                "Create such objects inside the factory, or use --serial_mode."
            ) from None


def check_layers(config: Config) -> None:
    """Refuse layers that are far too large, before building them takes all the memory."""
    layers = ("encoder_conv_mlp_layers", "encoder_mlp_layers", "q_head_layers")
    weights = {name: sum(a * b for a, b in itertools.pairwise(getattr(config, name))) for name in layers}
    weights["rnn_size"] = 3 * config.rnn_size**2 * (config.use_rnn or config.match_rnn_parameters)
    name, available = max(weights, key=weights.__getitem__), machine.available_memory()
    if (needed := 4 * weights[name] * (1 + (_LEARNER_COPIES if config.device == "cpu" else 2))) > available:
        raise SettingsError(
            f"--{name}={getattr(config, name)} needs over {needed / 2**30:,.1f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB is free. Use smaller layers."
        )


def check_memory(algorithm: Algorithm[Any], model: Model, columns: Mapping[str, Column], task: Task) -> int:
    """Refuse a run whose main allocations cannot fit, or give their bytes. A user's env is not counted."""
    c = algorithm.config
    row = sum(column.nbytes for column in columns.values())
    weights = 4 * sum(p.numel() for p in model.parameters())
    local = c.inference == "local"
    actors = c.num_workers if local else c.policy_workers_per_policy
    on_host = c.device == "cpu"
    learners = c.num_workers if algorithm.hogwild else 1
    batch = min(c.batch_size, algorithm.held_rows())
    needs = {
        "envs and their trajectories (lower --num_envs or --rollout)": c.num_envs
        * (task.env_bytes + SLOTS_PER_GROUP * (c.rollout + 1) * row),
        "batches (lower --batch_size or --circular_buffer_size)": learners
        * (algorithm.held_rows() * row + 4 * batch * model.floats_per_row() if on_host else batch * row),
        "copies of the network (use smaller layers)": weights
        * (learners * (_LEARNER_COPIES if on_host else 2) + actors),
        "processes (lower --num_workers)": 0
        if c.serial_mode
        else (actors + 1) * _PROCESS_BYTES["torch"] + (0 if local else c.num_workers * _PROCESS_BYTES["plain"]),
    }
    needed, available = sum(needs.values()), machine.available_memory()
    if needed > available:
        largest = max(needs, key=needs.__getitem__)
        raise SettingsError(
            f"This run needs about {needed / 2**30:,.1f} GiB of memory, and {available / 2**30:,.1f} GiB is free. "
            f"The largest part, {needs[largest] / 2**30:,.1f} GiB, is {largest}."
        )
    return int(needed)


def check_shm(task: Task, envs: int) -> None:
    """An engine that finds no room in /dev/shm dies of a bus error. asyncrl's own memory is not there."""
    if task.shm_bytes and (shm := Path("/dev/shm")).is_dir():
        needed, free = envs * task.shm_bytes, shutil.disk_usage(shm).free
        if needed > free:
            raise SettingsError(
                f"Each engine needs {task.shm_bytes / 2**20:.2f} MiB in {shm}, so {envs} need {needed / 2**20:,.2f}, "
                f"and {free / 2**20:,.2f} is free. Enlarge it (docker run --shm-size), or lower --num_envs."
            )


def check_open_files(config: Config) -> None:
    """Raise the limit on open files if the workers need it, and refuse the run if that is not allowed."""
    workers = config.num_workers + config.policy_workers_per_policy + 2
    needed = psutil.Process().num_fds() + _OTHER_FILES + _FILES_PER_WORKER * workers
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise SettingsError(
            f"This run needs {needed} open files, and the limit is {hard}. Raise `ulimit -n` or lower --num_workers."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
