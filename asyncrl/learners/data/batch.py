"""A training batch, and how trajectories are regrouped into batches."""

from collections import deque
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.trajectory import STATE
from asyncrl.replay.replay import Items
from asyncrl.system.transfers import Uploader, host_tensor


@dataclass
class Batch:
    timesteps: dict[str, Tensor]
    """What the network runs over, as [T', B, ...]. It includes any timesteps for burn-in and bootstrapping."""
    steps: dict[str, Tensor]
    """The part that can have a loss, as [T, B, ...]. Its field `valid` marks the timesteps that are real steps."""
    state: Tensor
    """The recurrent state before the first timestep."""
    uses: int = 0
    """How often a circular buffer has served this batch, this time included."""
    cache: dict[str, Tensor] = field(default_factory=dict)
    """What was computed on an earlier use."""
    cached_at: int = 0
    """For the stage that fills the cache, to tell whether it is out of date."""
    items: Items | None = None
    """Where its sequences are in the replay."""
    length: int | None = None
    """T, if `steps` are the first T of `timesteps`."""

    @classmethod
    def of_timesteps(cls, timesteps: dict[str, Tensor], state: Tensor, length: int) -> "Batch":
        return cls(timesteps, {name: x[:length] for name, x in timesteps.items()}, state, length=length)

    @classmethod
    def of_trajectories(cls, timesteps: dict[str, Tensor], state: Tensor) -> "Batch":
        """From T + 1 timesteps, of which the last is only there to bootstrap from."""
        return cls.of_timesteps(timesteps, state, len(next(iter(timesteps.values()))) - 1)

    @property
    def first_use(self) -> bool:
        return self.uses == 1

    def flatten(self) -> tuple[Hashable, dict[str, Tensor]]:
        """What an update may know of the batch: the plain values, and the tensors."""
        parts = {"timesteps": self.timesteps, "steps": {} if self.length else self.steps, "cache": self.cache}
        tensors = {f"{part}/{name}": x for part, fields in parts.items() for name, x in fields.items()}
        return (self.length, self.first_use), tensors | {STATE: self.state}

    @classmethod
    def unflatten(cls, values: Any, tensors: Mapping[str, Tensor]) -> "Batch":
        (length, first_use), timesteps, state = values, under("timesteps/", tensors), tensors[STATE]
        batch = (
            cls.of_timesteps(timesteps, state, length) if length else cls(timesteps, under("steps/", tensors), state)
        )
        batch.uses, batch.cache = int(first_use), under("cache/", tensors)
        return batch

    def bootstrap_inputs(self, recurrent: bool) -> dict[str, Tensor]:
        """What a network must run over to give the value of the last timestep."""
        return self.timesteps if recurrent else {name: x[-1:] for name, x in self.timesteps.items()}


class Batcher:
    """Regroups the agents of trajectories into batches of `width` agents on the device."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.full: deque[Batch] = deque()
        self._width, self._device, self._upload = width, device, Uploader(device)
        self._filling: dict[str, Tensor] = {}
        self._filled, self._next_width = 0, width

    def resize(self, width: int) -> None:
        """A batch that is partly filled keeps its width."""
        self._next_width = width
        if not self._filled:
            self._width = width

    @property
    def free_capacity(self) -> int:
        return self._width - self._filled

    def add(self, trajectory: Mapping[str, np.ndarray | Tensor]) -> None:
        """Take up to `free_capacity` agents."""
        # With a leading axis of 1 on the state, agents are axis 1 of every field.
        fields = {
            name: torch.as_tensor(x[None] if name == STATE else x)
            for name, x in trajectory.items()
            if not name.startswith("episode_")
        }
        if not self._filling:
            self._filling = {name: self._empty_like(x) for name, x in fields.items()}
        agents = len(trajectory[STATE])
        for name, x in fields.items():
            self._filling[name].narrow(1, self._filled, agents).copy_(x)
        self._filled += agents
        if not self.free_capacity:
            timesteps = self._upload(self._filling)
            state = timesteps.pop(STATE)[0]
            self.full.append(Batch.of_trajectories(timesteps, state))
            self._filling, self._filled, self._width = {}, 0, self._next_width

    def _empty_like(self, x: Tensor) -> Tensor:
        shape = len(x), self._width, *x.shape[2:]
        return host_tensor(shape, x.dtype, self._device) if x.is_cpu else x.new_empty(shape)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names have this prefix, without it."""
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def as_float32(timesteps: Mapping[str, Tensor], names: Container[str]) -> dict[str, Tensor]:
    """For a user's code, whose layers take no float64. Only the named fields change."""
    return {name: x.float() if name in names and x.dtype == torch.float64 else x for name, x in timesteps.items()}
