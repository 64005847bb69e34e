"""The replay's sizes.

Each env has a ring of rows. An *item* is a window of one ring: `burn_in` rows that only warm the state up, `length`
rows that train, and `lookahead` rows to bootstrap from. One starts every `stride` rows, whatever the episodes do.
A feed-forward learner's transition is the short case, with a length and a stride of 1.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from asyncrl.core.trajectory import FieldSpec

_BYTES_PER_ITEM = 17  # its priority with a share of the tree, its uses and its birth


@dataclass(frozen=True)
class Layout:
    fields: dict[str, FieldSpec]
    """What is kept of each row."""
    inputs: tuple[str, ...]
    """The columns that the network reads."""
    stacked: str | None
    """The column that is a stack of frames, of which a row keeps only the newest."""
    state_size: int
    """Of the recurrent state that is kept from before each rollout. 0 if none is."""
    capacity: int
    envs: int
    rollout: int
    burn_in: int = 0
    length: int = 1
    stride: int = 1
    n_step: int = 1
    recurrent: bool = False
    padding: dict[str, np.ndarray] = field(default_factory=dict)
    """What a row of padding holds, in columns where the network could not take 0."""

    @property
    def transitions(self) -> bool:
        """Whether the network needs only an item's first row and the one that it bootstraps from."""
        return self.length == 1 and not self.recurrent

    @property
    def lookahead(self) -> int:
        """Enough for the first trained row's whole return. The last ones of a long item get shorter returns."""
        return max(self.n_step - self.length + 1, 1)

    @property
    def window(self) -> int:
        return self.burn_in + self.length + self.lookahead

    @property
    def history(self) -> int:
        """How many rows back the frames of a stack reach."""
        return self.fields[self.stacked].shape[0] - 1 if self.stacked else 0

    @property
    def ring(self) -> int:
        """Rows for each env."""
        unit = math.lcm(self.rollout, self.stride)
        return -(-self.capacity // (self.envs * unit)) * unit

    @property
    def least_capacity(self) -> int:
        """With less, an item could be overwritten before it is whole."""
        return self.envs * (self.history + self.window + self.stride + self.rollout)

    @property
    def stored(self) -> dict[str, FieldSpec]:
        """The columns as they lie in the rings."""
        if not self.stacked:
            return self.fields
        (depth, *frame), dtype = self.fields[self.stacked]
        return self.fields | {self.stacked: FieldSpec(tuple(frame), dtype), "frames_back": FieldSpec((depth,), "int16")}

    @property
    def bytes_per_row(self) -> float:
        rows = sum(column.nbytes for column in self.stored.values())
        return rows + 4 * self.state_size / self.rollout + _BYTES_PER_ITEM / self.stride

    @property
    def nbytes(self) -> int:
        return math.ceil(self.envs * self.ring * self.bytes_per_row)
