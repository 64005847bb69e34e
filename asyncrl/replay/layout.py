"""The replay's sizes.

Each env has a ring buffer of timesteps. An *item* is a window of one ring: `burn_in` timesteps that only warm up the
recurrent state, `length` that are trained on, and `lookahead` to bootstrap from. An item starts every `stride`
timesteps, regardless of episode boundaries. A feed-forward learner's transition has a length and a stride of 1.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from asyncrl.core.trajectory import FieldSpec

_BYTES_PER_ITEM = 17  # its priority with the sum tree's overhead, its sample count and its insertion time


@dataclass(frozen=True)
class Layout:
    fields: dict[str, FieldSpec]
    """The fields stored for each timestep."""
    inputs: tuple[str, ...]
    """The fields that the network reads."""
    stacked: str | None
    """The field that is a stack of frames, of which a timestep keeps only the newest."""
    state_size: int
    """The size of the recurrent state stored before each rollout, or 0 if none is stored."""
    capacity: int
    envs: int
    rollout: int
    burn_in: int = 0
    length: int = 1
    stride: int = 1
    n_step: int = 1
    recurrent: bool = False
    padding: dict[str, np.ndarray] = field(default_factory=dict)
    """The value of a padding timestep, for fields in which 0 is not a valid input to the network."""

    @property
    def transitions(self) -> bool:
        """Whether the network needs only an item's first timestep and the one that it bootstraps from."""
        return self.length == 1 and not self.recurrent

    @property
    def lookahead(self) -> int:
        """Enough for the first trained timestep's full return. The last ones of a long item get shorter returns."""
        return max(self.n_step - self.length + 1, 1)

    @property
    def window(self) -> int:
        return self.burn_in + self.length + self.lookahead

    @property
    def history(self) -> int:
        """How many timesteps back the frames of a stack reach."""
        return self.fields[self.stacked].shape[0] - 1 if self.stacked else 0

    @property
    def ring(self) -> int:
        """The length of each env's ring buffer, in timesteps."""
        unit = math.lcm(self.rollout, self.stride)
        return -(-self.capacity // (self.envs * unit)) * unit

    @property
    def min_capacity(self) -> int:
        """With a smaller capacity, an item could be overwritten before it is complete."""
        return self.envs * (self.history + self.window + self.stride + self.rollout)

    @property
    def stored(self) -> dict[str, FieldSpec]:
        """The fields as the ring buffers store them."""
        if not self.stacked:
            return self.fields
        (depth, *frame), dtype = self.fields[self.stacked]
        return self.fields | {self.stacked: FieldSpec(tuple(frame), dtype), "frames_back": FieldSpec((depth,), "int16")}

    @property
    def bytes_per_timestep(self) -> float:
        field_bytes = sum(spec.nbytes for spec in self.stored.values())
        return field_bytes + 4 * self.state_size / self.rollout + _BYTES_PER_ITEM / self.stride

    @property
    def nbytes(self) -> int:
        return math.ceil(self.envs * self.ring * self.bytes_per_timestep)
