"""From trajectories to batches, and the order in which batches are reused."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from asyncrl.trajectory import STATE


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
    """Regroups the agents of trajectories, of any width, into batches of `width` agents on the device."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.full: deque[Batch] = deque()
        self._width, self._device = width, device
        self._filling: dict[str, Tensor] = {}
        self._filled = 0

    @property
    def room(self) -> int:
        return self._width - self._filled

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        # With a leading axis of 1 on the state, agents are axis 1 of everything.
        columns = {name: torch.from_numpy(x[None] if name == STATE else x) for name, x in trajectory.items()}
        taken, agents = 0, len(trajectory[STATE])
        while taken < agents:
            if not self._filling:
                pinned = self._device.type == "cuda"
                self._filling = {
                    name: torch.empty((len(x), self._width, *x.shape[2:]), dtype=x.dtype, pin_memory=pinned)
                    for name, x in columns.items()
                }
            count = min(agents - taken, self.room)
            for name, x in columns.items():
                self._filling[name].narrow(1, self._filled, count).copy_(x.narrow(1, taken, count))
            taken += count
            self._filled += count
            if self._filled == self._width:
                rows = {name: x.to(self._device, non_blocking=x.is_pinned()) for name, x in self._filling.items()}
                self.full.append(Batch(rows, rows.pop(STATE)[0]))
                self._filling, self._filled = {}, 0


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
