"""The rollout worker: steps groups of envs and fills their slots. It does not import torch."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from asyncrl.envs.group import EnvGroup, Row
from asyncrl.envs.grouping import make_group
from asyncrl.envs.task import Task
from asyncrl.shared_mem.bulletin import Bulletin
from asyncrl.shared_mem.queues import Queue, Request, drain
from asyncrl.shared_mem.slots import SLOTS_PER_GROUP, Slots, Ticket
from asyncrl.spaces import Spaces
from asyncrl.trajectory import STATE, empty_row, input_columns
from asyncrl.workers.component import Component, Emit, Fault, Healthy, Stopwatch


class LearnerLink(Protocol):
    """Takes full slots and gives back free ones."""

    def send(self, ticket: Ticket, /) -> None: ...

    def poll(self, timeout: float, /) -> bool: ...

    def recv(self) -> Ticket: ...

    def fileno(self) -> int: ...


class InferenceClient(Protocol):
    def ask(self, request: Request) -> None: ...

    def answered(self, timeout: float) -> list[int]:
        """The slots whose requests now have their actions written in."""


class CentralInference:
    """Asks the inference processes. While one group waits for them, the worker steps its other one."""

    def __init__(self, requests: Queue, answers: Queue) -> None:
        self._requests, self._answers = requests, answers

    def ask(self, request: Request) -> None:
        self._requests.put(tuple(request))

    def answered(self, timeout: float) -> list[int]:
        return self._answers.take_all(timeout)


class LocalInference:
    """Calls `act` in this process."""

    def __init__(self, act: Callable[[list[Request]], None]) -> None:
        self._act = act
        self._requests: list[Request] = []

    def ask(self, request: Request) -> None:
        self._requests.append(request)

    def answered(self, timeout: float) -> list[int]:
        requests, self._requests = self._requests, []
        self._act(requests)
        return [request.slot for request in requests]


@dataclass
class _Group:
    envs: EnvGroup
    free: deque[int]
    next_inputs: Row
    """Row 0 of the next trajectory."""
    slot: int | None = None
    rows: list[Row] = field(default_factory=list)
    t: int = 0
    faults_at_start: int = 0
    bulletin_seen: int = -1


class RolloutWorker(Component):
    """`groups` gives each group's id and the indices of its envs.

    In `lock_step` a group uses one slot only, so it cannot go on until the learner has trained on it.
    """

    def __init__(
        self,
        task: Task,
        spaces: Spaces,
        groups: dict[int, range],
        seed: int,
        reward_scale: float,
        slots: Slots,
        bulletin: Bulletin,
        lock_step: bool,
        learner: LearnerLink,
        inference: InferenceClient,
        stopwatch: Stopwatch,
        emit: Emit,
    ) -> None:
        self._slots, self._learner, self._inference = slots, learner, inference
        self._stopwatch, self._emit = stopwatch, emit
        self._faults, self._proven = 0, False
        self._bulletin = bulletin
        self._rows: dict[int, list[Row]] = {}
        self._groups: dict[int, _Group] = {}
        drain(learner)
        try:
            for group, indices in groups.items():
                free = deque(slots.reclaim(group, 1 if lock_step else SLOTS_PER_GROUP))
                envs = make_group(task, spaces, indices, seed, self._on_fault, reward_scale)
                first_row = empty_row(input_columns(spaces), len(indices))
                self._groups[group] = _Group(envs, free, first_row)
                self._read_bulletin(self._groups[group])
                envs.reset(first_row)
        except BaseException:
            self.close()
            raise

    def step(self, timeout: float) -> None:
        idle = [group for group in self._groups.values() if group.slot is None]
        if idle:
            stuck = len(idle) == len(self._groups) and not any(group.free for group in idle)
            self._take_back_slots(timeout if stuck else 0)
            for group in idle:
                if group.free:
                    self._begin_trajectory(group)
            if all(group.slot is None for group in self._groups.values()):
                return
        for slot in self._inference.answered(timeout):
            self._advance(self._groups[Slots.group_of(slot)], slot)

    def finish(self) -> None:
        self._stopwatch.flush()

    def close(self) -> None:
        for group in self._groups.values():
            group.envs.close()

    def _take_back_slots(self, timeout: float) -> None:
        while self._learner.poll(timeout):
            if not self._slots.is_void(ticket := self._learner.recv()):
                self._groups[Slots.group_of(ticket.slot)].free.append(ticket.slot)
            timeout = 0

    def _read_bulletin(self, group: _Group) -> None:
        group.bulletin_seen, attributes = self._bulletin.news(group.bulletin_seen)
        if attributes:
            group.envs.set_attributes(attributes)

    def _begin_trajectory(self, group: _Group) -> None:
        self._read_bulletin(group)
        slot = group.slot = group.free.popleft()
        if slot not in self._rows:
            self._rows[slot] = self._slots.rows(slot)
        group.rows, group.t, group.faults_at_start = self._rows[slot], 0, self._faults
        for name, values in group.next_inputs.items():
            group.rows[0][name][:] = values
        self._slots.trajectory(slot)[STATE][:] = self._slots.live_state(Slots.group_of(slot))
        self._inference.ask(Request(slot, 0))

    def _advance(self, group: _Group, slot: int) -> None:
        started = time.perf_counter()
        group.envs.step(group.rows[group.t], group.rows[group.t + 1])
        group.t += 1
        self._stopwatch.add("env", started)
        if group.t < self._slots.rollout:
            self._inference.ask(Request(slot, group.t))
            return
        # The learner only reads a slot, so its last row stays as it is until this group writes there again.
        group.next_inputs = {name: group.rows[-1][name] for name in group.next_inputs}
        group.slot = None
        self._learner.send(self._slots.submit(slot))
        if not self._proven and self._faults == group.faults_at_start:
            self._proven = True
            self._emit(Healthy())

    def _on_fault(self, text: str) -> None:
        self._faults, self._proven = self._faults + 1, False
        self._emit(Fault(text))
