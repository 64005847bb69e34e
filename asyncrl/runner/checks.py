"""Checks of the machine and the env, made before any worker starts."""

import dataclasses
import logging

import cloudpickle
import torch

from asyncrl.config.context import Hardware
from asyncrl.config.settings import Config
from asyncrl.core import plugins
from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import Spaces
from asyncrl.envs.policy_mapping import policy_by_agent
from asyncrl.envs.probe import Probe
from asyncrl.envs.spec import EnvSpec
from asyncrl.evaluation.devices import find_device
from asyncrl.evaluation.players import check_has_opponents, open_opponents
from asyncrl.evaluation.watching import check_renders
from asyncrl.graphs.cpu.instructions import library
from asyncrl.models.kernels.compiler import why_unavailable
from asyncrl.runner.monitoring.wandb_log import check_wandb
from asyncrl.system import machine
from asyncrl.system.ranks import Rank

logger = logging.getLogger(__name__)


def find_hardware(device: str) -> Hardware:
    device = find_device(device)
    bf16 = device == "cpu" and machine.cpu_has_bf16()
    if device.startswith("cuda"):
        bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    int16 = device == "cpu" and machine.cpu_favours_int16() and not (bf16 and why_unavailable())
    return Hardware(machine.usable_cores(), device, bf16, machine.available_memory(), int16)


def with_usable_precision(config: Config) -> Config:
    if config.precision == "int16" and (reason := why_unavailable() if config.device == "cpu" else "it is for CPUs"):
        logger.warning(f"Using precision=fp32, not the faster int16: {reason}.")
        return dataclasses.replace(config, precision="fp32")
    return config


def prepare_fused_kernels(config: Config) -> None:
    """Compile them now if need be, so that the workers do not all do so at once."""
    on_cpu = config.device == "cpu" or config.inference == "local"
    if config.update_mode == "graph" and on_cpu and isinstance(reason := library(), str):
        logger.warning(f"Graphs on the CPU replay torch's operations, which is slower than fusing them: {reason}.")


def check_env_spec(config: Config, env_spec: EnvSpec, spaces: list[Spaces]) -> None:
    if config.exploration_loss == "symmetric_kl" and not all(each.action_choices for each in spaces):
        raise SettingsError("--exploration_loss=symmetric_kl needs discrete actions. Use entropy.")
    if config.env_frameskip not in (None, env_spec.frame_skip):
        raise SettingsError(f"{env_spec.name} has a frame skip of {env_spec.frame_skip}. Leave out --env_frameskip.")
    if config.with_wandb:
        check_wandb()
    if config.eval_video:
        check_renders(env_spec)
    parts = plugins.factories_of(vars(config)).values()
    to_pickle = {env_spec.name: env_spec} | {name: part for by_name in parts for name, part in by_name.items()}
    for name, value in to_pickle.items() if not config.serial_mode else ():
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            raise SettingsError(
                f"{name} cannot be sent to the workers: {error}. "
                "Create such objects inside the factory, or use --serial_mode."
            ) from None


def check_opponent(config: Config, env_spec: EnvSpec, env_probe: Probe) -> None:
    check_has_opponents(env_spec, config.eval_opponent, "--eval_opponent")
    if config.eval_opponent:
        agent_policies = policy_by_agent(config.policy_mapping, env_probe.agents)
        open_opponents(config.eval_opponent, agent_policies, env_probe.agents, by_policy=bool(config.policy_mapping))


def check_ranks(config: Config, rank: Rank | None) -> None:
    if rank and config.spec.hogwild:
        raise SettingsError(
            f"{config.algo}'s workers share one machine's memory. Use --algo impala, or start it without torchrun."
        )
    if rank and (config.num_policies > 1 or config.self_play == "pool"):
        raise SettingsError(
            "Several policies, population-based training and a pool of past versions all load other policies' "
            "checkpoints while they train, and under torchrun only rank 0 has those. Start it without torchrun."
        )
