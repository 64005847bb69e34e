"""From trajectories to batches, and the order in which batches are reused."""

from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.seeds import derive_seed
from asyncrl.core.trajectory import STATE
from asyncrl.system.transfers import Uploader, host_tensor


@dataclass
class Batch:
    rows: dict[str, Tensor]
    state: Tensor
    uses: int = 0
    cache: dict[str, Tensor] = field(default_factory=dict)
    """What the learner worked out on an earlier visit."""
    bootstraps: bool = True
    """The last row is only there to bootstrap from."""

    @cached_property
    def steps(self) -> dict[str, Tensor]:
        """The rows that can have a loss."""
        return {name: x[:-1] for name, x in self.rows.items()} if self.bootstraps else self.rows


class Batcher:
    """Regroups the agents of trajectories into batches of `width` agents on the device."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.full: deque[Batch] = deque()
        self._width, self._device, self._upload = width, device, Uploader(device)
        self._filling: dict[str, Tensor] = {}
        self._filled = 0

    @property
    def room(self) -> int:
        return self._width - self._filled

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        """Take up to `room` agents."""
        # With a leading axis of 1 on the state, agents are axis 1 of everything.
        columns = {
            name: torch.from_numpy(x[None] if name == STATE else x)
            for name, x in trajectory.items()
            if not name.startswith("episode_")
        }
        if not self._filling:
            self._filling = {
                name: host_tensor((len(x), self._width, *x.shape[2:]), x.dtype, self._device)
                for name, x in columns.items()
            }
        agents = len(trajectory[STATE])
        for name, x in columns.items():
            self._filling[name].narrow(1, self._filled, agents).copy_(x)
        self._filled += agents
        if not self.room:
            rows = self._upload(self._filling)
            self.full.append(Batch(rows, rows.pop(STATE)[0]))
            self._filling, self._filled = {}, 0


def as_float32(rows: Mapping[str, Tensor], names: Container[str]) -> dict[str, Tensor]:
    """For a user's code, whose layers take no float64. Only the named columns change."""
    return {name: x.float() if name in names and x.dtype == torch.float64 else x for name, x in rows.items()}


def last_rows(batch: Batch, recurrent: bool) -> dict[str, Tensor]:
    """What a network needs for row T, which was not acted on and so has no value yet."""
    return batch.rows if recurrent else {name: x[-1:] for name, x in batch.rows.items()}


class Epochs:
    """Shuffled minibatches of one round: steps for a feed-forward network, whole trajectories for a recurrent one."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.left: deque[Tensor] = deque()

    def begin(self, steps: dict[str, Tensor], state: Tensor, updates: int) -> None:
        c = self._config
        self._rows, self._state = steps, state
        if not c.use_rnn:
            self._rows = {name: x.flatten(0, 1)[None] for name, x in steps.items()}
            self._state = state.repeat(c.rollout, 1)
        parts = min(-(-c.num_envs * c.rollout // c.batch_size), len(self._state))
        generator = torch.Generator().manual_seed(derive_seed(c.seed, "minibatches", updates))
        for _ in range(c.num_epochs):
            self.left += torch.randperm(len(self._state), generator=generator).to(state.device).tensor_split(parts)

    def next(self) -> Batch:
        chosen = self.left.popleft()
        rows = {name: x.index_select(1, chosen) for name, x in self._rows.items()}
        if not self.left:
            del self._rows
        return Batch(rows, self._state.index_select(0, chosen), bootstraps=False)


class CircularBuffer:
    """IMPACT's buffer (Luo et al. 2020): `size` batches, visited in turn, each replaced after `uses` visits.

    The first batch is used once, the second twice and so on, so that the earliest data is not overfitted.
    """

    def __init__(self, size: int, uses: int, incoming: deque[Batch]) -> None:
        self.admitted = 0
        self._uses, self._incoming = uses, incoming
        self._places: deque[tuple[Batch, int] | None] = deque([None] * size)

    def ready(self) -> bool:
        return self._places[0] is not None or bool(self._incoming)

    def next(self) -> Batch:
        """The batch whose turn it is, with `uses` counting this visit."""
        place = self._places.popleft()
        if place is None:
            self.admitted += 1
            place = self._incoming.popleft(), min(self.admitted, self._uses)
        batch, allowed = place
        batch.uses += 1
        self._places.append(place if batch.uses < allowed else None)
        return batch
