"""The rollout worker: steps groups of envs and fills their slots. It does not import torch."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any, Protocol

from asyncrl.core.seeds import derive_seed, seed_globals
from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import STATE, empty_timestep, input_fields
from asyncrl.envs.batch.base import EnvBatch
from asyncrl.envs.batch.factory import open_shard
from asyncrl.envs.batch.step_writer import Row
from asyncrl.envs.policy_mapping import EnvShard
from asyncrl.envs.spec import EnvSpec
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.shared_mem.queues import Queue, Request, drain
from asyncrl.shared_mem.slots import SLOTS_PER_GROUP, SlotHandle, Slots
from asyncrl.workers.compactor import Compactor
from asyncrl.workers.component import Component, ComponentSpec, Emit, Fault, Games, Healthy, StageTimer, Unclosed

logger = logging.getLogger(__name__)


class LearnerLink(Protocol):
    """Takes full slots and gives back free ones."""

    def send(self, handle: SlotHandle, /) -> None: ...

    def poll(self, timeout: float, /) -> bool: ...

    def recv(self) -> SlotHandle: ...

    def fileno(self) -> int: ...


class InferenceClient(Protocol):
    def ask(self, policy: int, request: Request) -> None: ...

    def answered(self, timeout: float) -> list[tuple[int, int]]:
        """The policy and slot of each request that now has its actions written in."""


class CentralInference:
    """Asks each policy's inference processes. While one group waits for them, the worker steps its other one."""

    def __init__(self, requests: Mapping[int, Queue], answers: Queue) -> None:
        self._requests, self._answers = requests, answers

    def ask(self, policy: int, request: Request) -> None:
        self._requests[policy].put(tuple(request))

    def answered(self, timeout: float) -> list[tuple[int, int]]:
        return self._answers.take_all(timeout)


class LocalInference:
    """Calls each policy's `act` in this process."""

    def __init__(self, acts: Mapping[int, Callable[[list[Request]], None]]) -> None:
        self._acts = acts
        self._requests: dict[int, list[Request]] = {}

    def ask(self, policy: int, request: Request) -> None:
        self._requests.setdefault(policy, []).append(request)

    def answered(self, timeout: float) -> list[tuple[int, int]]:
        asked, self._requests = self._requests, {}
        for policy, requests in asked.items():
            self._acts[policy](requests)
        return [(policy, request.slot) for policy, requests in asked.items() for request in requests]


@dataclass(frozen=True)
class PolicyChannel:
    """What joins a worker to one policy. Its learner posts the reward `shaping`, if that can change."""

    slots: Slots
    learner: LearnerLink
    shaping: Broadcast | None = None


@dataclass(frozen=True, kw_only=True)
class SamplingSpec:
    """The envs of one rollout worker."""

    env_spec: EnvSpec
    spaces: Mapping[int, Spaces]
    """By policy."""
    shards: Sequence[EnvShard]
    seed: int
    reward_scale: float
    synchronous: bool
    """Each group then uses one slot for each policy, so it cannot continue until the learners have trained on them."""


@dataclass(frozen=True)
class CentralRolloutHandles:
    channels: Mapping[int, PolicyChannel]
    broadcast: Broadcast
    requests: Mapping[int, Queue]
    answers: Queue


@dataclass(frozen=True)
class CentralRolloutSpec(ComponentSpec[CentralRolloutHandles]):
    """A rollout worker that gets its actions from inference workers."""

    sampling: SamplingSpec

    def build(self, handles: CentralRolloutHandles, emit: Emit) -> Component:
        inference = CentralInference(handles.requests, handles.answers)
        return RolloutWorker(self.sampling, handles.channels, handles.broadcast, inference, StageTimer(emit), emit)


@dataclass
class _Part:
    policy: int
    channel: PolicyChannel
    free: deque[int]
    next_inputs: Row
    """Row 0 of the next trajectory."""
    slot: int = -1
    shaping_seen: int = -1


@dataclass
class _Group:
    envs: EnvBatch
    parts: list[_Part]
    rows: list[tuple[Row, ...]] = field(default_factory=list)
    """For each step, a row of each part. Empty between trajectories."""
    t: int = 0
    unanswered: int = 0
    faults_at_start: int = 0
    bulletin_seen: int = -1
    compactor: Compactor | None = None
    """Where envs can wait. The slot's rows then serve in turn, for as many steps as it takes to fill this."""


class RolloutWorker(Component):
    """`channels` are by policy. A group steps once every policy that plays in it has acted."""

    def __init__(
        self,
        spec: SamplingSpec,
        channels: Mapping[int, PolicyChannel],
        broadcast: Broadcast,
        inference: InferenceClient,
        timer: StageTimer,
        emit: Emit,
    ) -> None:
        shards, spaces, seed, synchronous = spec.shards, spec.spaces, spec.seed, spec.synchronous
        self._channels, self._broadcast, self._inference = channels, broadcast, inference
        self._timer, self._emit = timer, emit
        self._faults, self._proven = 0, False
        self._rows: dict[tuple[int, int], list[Row]] = {}
        self._groups: list[_Group] = []
        self._places: dict[tuple[int, int], tuple[_Group, _Part]] = {}
        """By policy, and the group's number among that policy's."""
        for channel in channels.values():
            drain(channel.learner)
        self._first_env = shards[0].envs.start
        # In lock step, the order in which groups are stepped must not decide what their envs draw.
        self._group_seed = seed if synchronous and len(shards) > 1 else None
        emit(Unclosed(range(self._first_env, shards[-1].envs.stop)))
        try:
            for shard in shards:
                seed_globals(derive_seed(seed, "building envs", shard.envs.start))
                parts = [
                    _Part(
                        policy,
                        channels[policy],
                        deque(channels[policy].slots.reclaim(number, 1 if synchronous else SLOTS_PER_GROUP)),
                        empty_timestep(input_fields(spaces[policy]), len(columns)),
                    )
                    for policy, number, columns in shard.parts
                ]
                envs = open_shard(
                    spec.env_spec, [spaces[p.policy] for p in parts], shard, seed, self._on_fault, spec.reward_scale
                )
                self._groups.append(group := _Group(envs, parts))
                self._places |= {key[:2]: (group, part) for key, part in zip(shard.parts, parts, strict=True)}
                self._read_bulletins(group)
                if envs.waited is not None:
                    slots, number = parts[0].channel.slots, shard.parts[0][1]
                    group.compactor = Compactor(slots.trajectory(number * SLOTS_PER_GROUP), slots.live_state(number))
                seed_globals(derive_seed(seed, "stepping envs", shard.envs.start))  # an env may have imported torch
                envs.reset_parts([part.next_inputs for part in parts])
        except BaseException:
            self.close()
            raise

    def step(self, timeout: float) -> None:
        idle = [group for group in self._groups if not group.rows]
        if idle:
            stuck = len(idle) == len(self._groups) and not any(map(_may_begin, idle))
            self._take_back_slots(timeout if stuck else 0)
            for group in filter(_may_begin, idle):
                self._begin_trajectory(group)
            if not any(group.rows for group in self._groups):
                return
        for policy, slot in self._inference.answered(timeout):
            group, _ = self._places[policy, Slots.group_of(slot)]
            group.unanswered -= 1
            if not group.unanswered:
                self._advance(group)

    def finish(self) -> None:
        self._timer.flush()

    def close(self) -> None:
        for group in reversed(self._groups):
            group.envs.close(self._on_closed)
        self._on_closed(range(self._first_env, self._first_env), None)  # those that were never built

    def _on_closed(self, envs: range, error: str | None) -> None:
        with contextlib.suppress(OSError):  # the runner may be gone
            if error:
                logger.warning(f"Closing env {envs[0]} failed: {error}")
            self._emit(Unclosed(range(self._first_env, envs.start)))

    def _take_back_slots(self, timeout: float) -> None:
        if timeout:
            links: list[Any] = [channel.learner for channel in self._channels.values()]
            wait(links, timeout)
        for policy, channel in self._channels.items():
            while channel.learner.poll(0):
                if not channel.slots.is_void(handle := channel.learner.recv()):
                    self._places[policy, Slots.group_of(handle.slot)][1].free.append(handle.slot)

    def _read_bulletins(self, group: _Group) -> None:
        group.bulletin_seen, attributes = self._broadcast.poll(group.bulletin_seen)
        if attributes:
            group.envs.set_attributes(attributes)
        for number, part in enumerate(group.parts):
            if part.channel.shaping:
                part.shaping_seen, shaping = part.channel.shaping.poll(part.shaping_seen)
                if shaping:
                    group.envs.set_shaping(number, shaping)

    def _begin_trajectory(self, group: _Group) -> None:
        self._read_bulletins(group)
        for part in group.parts:
            slots, part.slot = part.channel.slots, part.free.popleft()
            if (key := (part.policy, part.slot)) not in self._rows:
                self._rows[key] = slots.rows(part.slot)
            for name, values in part.next_inputs.items():
                self._rows[key][0][name][:] = values
            slots.trajectory(part.slot)[STATE][:] = slots.live_state(Slots.group_of(part.slot))
        group.rows = list(zip(*(self._rows[part.policy, part.slot] for part in group.parts), strict=True))
        group.t, group.faults_at_start = 0, self._faults
        self._ask(group)

    def _ask(self, group: _Group) -> None:
        group.unanswered = len(group.parts)
        for part in group.parts:
            self._inference.ask(part.policy, Request(part.slot, group.t))

    def _advance(self, group: _Group) -> None:
        started = time.perf_counter()
        if self._group_seed is not None:
            part = group.parts[0]
            turn = part.policy, part.slot, part.channel.slots.generation(part.slot), group.t
            seed_globals(hash((self._group_seed, *turn)) % 2**32)
        rows, last_rows = group.rows[group.t % len(group.rows)], group.rows[(group.t + 1) % len(group.rows)]
        group.envs.step_parts(rows, last_rows)
        group.t += 1
        if group.compactor:
            assert group.envs.waited is not None
            group.compactor.add(rows[0], group.envs.waited)
        self._timer.add("env", started)
        if not (group.compactor.full if group.compactor else group.t == len(group.rows) - 1):
            self._ask(group)
            return
        group.rows = []
        if group.compactor:
            [part] = group.parts
            last_rows = ({name: last_rows[0][name].copy() for name in part.next_inputs},)
            group.compactor.move_to(part.channel.slots.trajectory(part.slot), last_rows[0])
        if results := group.envs.take_results():
            self._emit(Games(results))
        for part, last in zip(group.parts, last_rows, strict=True):
            # The learner only reads a slot, so its last row stays as it is until this group writes there again.
            part.next_inputs = {name: last[name] for name in part.next_inputs}
            part.channel.learner.send(part.channel.slots.submit(part.slot))
        if not self._proven and self._faults == group.faults_at_start:
            self._proven = True
            self._emit(Healthy())

    def _on_fault(self, text: str) -> None:
        self._faults, self._proven = self._faults + 1, False
        self._emit(Fault(text))


def _may_begin(group: _Group) -> bool:
    return all(part.free for part in group.parts)
