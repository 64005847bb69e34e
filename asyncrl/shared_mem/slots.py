"""Trajectory slots.

Each group of envs has its own few slots. A slot belongs to the actor (the group's rollout worker, and the
inference that it is waiting for) until the learner `accept`s it, and then to the learner until `release`.
Only a `SlotHandle` travels between them. A group with no free slot waits, which bounds memory and policy lag.

Owner and generation are in shared memory. A group's new worker can `reclaim` what the learner does not hold,
and the learner then ignores handles that the old worker had sent. The new worker likewise ignores those that the
learner sent back to the old one.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from asyncrl.core.trajectory import STATE, FieldSpec
from asyncrl.shared_mem.arrays import SharedArrays

SLOTS_PER_GROUP = 2
_ACTOR, _LEARNER = 0, 1


class SlotHandle(NamedTuple):
    slot: int
    generation: int


class Slots:
    """The slots of one policy. `widths` is the number of agents in each group."""

    def __init__(self, fields: Mapping[str, FieldSpec], rollout: int, widths: list[int], state_size: int) -> None:
        self.rollout, self.groups, self._widths, self._names = rollout, len(widths), widths, list(fields)
        self._shared = SharedArrays(self.layout(fields, rollout, widths, state_size))

    @staticmethod
    def layout(
        fields: Mapping[str, FieldSpec], rollout: int, widths: list[int], state_size: int
    ) -> dict[str, FieldSpec]:
        count, width = SLOTS_PER_GROUP * len(widths), max(widths)
        return {
            name: FieldSpec((count, rollout + 1, width, *spec.shape), spec.dtype) for name, spec in fields.items()
        } | {
            STATE: FieldSpec((count, width, state_size)),
            "live_state": FieldSpec((len(widths), width, state_size)),
            "acting": FieldSpec((len(widths),), "int32"),
            "owner": FieldSpec((count,), "int8"),
            "generation": FieldSpec((count,), "int64"),
        }

    @staticmethod
    def group_of(slot: int) -> int:
        return slot // SLOTS_PER_GROUP

    def trajectory(self, slot: int) -> dict[str, np.ndarray]:
        """Views of the slot: every field as [T+1, B, ...], and the state from before timestep 0."""
        width = self._widths[self.group_of(slot)]
        views = {name: self._shared[name][slot, :, :width] for name in self._names}
        return views | {STATE: self._shared[STATE][slot, :width]}

    def timesteps(self, slot: int) -> list[dict[str, np.ndarray]]:
        """Views of the slot, one dict per timestep."""
        views = self.trajectory(slot)
        return [{name: views[name][t] for name in self._names} for t in range(self.rollout + 1)]

    def live_state(self, group: int) -> np.ndarray:
        """The group's recurrent state from before the timestep that it is about to act on."""
        return self._shared["live_state"][group, : self._widths[group]]

    def acting(self, group: int) -> np.ndarray:
        """A view of one number: how many rows of the timestep and live state to act on, or 0 for all of them."""
        return self._shared["acting"][group : group + 1]

    def reclaim(self, group: int, count: int = SLOTS_PER_GROUP) -> list[int]:
        """Take those of the group's first `count` slots that the learner does not hold. Their handles become stale."""
        group_slots = range(group * SLOTS_PER_GROUP, group * SLOTS_PER_GROUP + count)
        with self._shared.locked():
            free = [slot for slot in group_slots if self._shared["owner"][slot] == _ACTOR]
            self._shared["generation"][free] += 1
        self.live_state(group)[:] = 0
        return free

    def generation(self, slot: int) -> int:
        return int(self._shared["generation"][slot])

    def submit(self, slot: int) -> SlotHandle:
        return SlotHandle(slot, self.generation(slot))

    def is_stale(self, handle: SlotHandle) -> bool:
        return self.generation(handle.slot) != handle.generation

    def accept(self, handle: SlotHandle) -> bool:
        """Take the slot for the learner, unless the handle is stale."""
        with self._shared.locked():
            if self.is_stale(handle):
                return False
            self._shared["owner"][handle.slot] = _LEARNER
            return True

    def release(self, handle: SlotHandle) -> SlotHandle:
        """Free the slot. Returns the handle to send back to the rollout worker."""
        with self._shared.locked():
            self._shared["generation"][handle.slot] += 1
            self._shared["owner"][handle.slot] = _ACTOR
            return self.submit(handle.slot)
