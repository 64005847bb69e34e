"""The facts about the env and the machine that automatic settings depend on."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

EnvFamily = Literal["doom", "atari", "pixels", "continuous", "discrete"]
ENV_FAMILIES: tuple[EnvFamily, ...] = get_args(EnvFamily)
IMAGE_FAMILIES = ("doom", "atari", "pixels")
Settings = dict[str, Any]


@dataclass(frozen=True)
class Hardware:
    """`bf16` is true if the device supports it natively, and `int16` if fixed point is its fastest arithmetic."""

    cores: int
    device: str
    bf16: bool
    free_bytes: int = 2**62
    int16: bool = False
    ranks: int = 1


@dataclass(frozen=True)
class EnvCosts:
    """The measured costs of one env. A factory that returns a vector env makes `width` envs at a time."""

    width: int = 1
    step_seconds: float = 0.0
    nbytes: int = 0
    agents: int = 0
    """The number of agents in a PettingZoo parallel env or a VMAS env, or 0 for any other env."""
    on_device: bool = False
    """Whether it is a tensor env."""
