"""The rollout worker: steps groups of envs and fills their slots. It does not import torch."""

import contextlib
import itertools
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
from asyncrl.envs.batch.step_writer import Timestep
from asyncrl.envs.batch.turn_based import TurnBasedBatch
from asyncrl.envs.policy_mapping import EnvShard
from asyncrl.envs.spec import EnvSpec
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.shared_mem.queues import Queue, Request, drain
from asyncrl.shared_mem.slots import SLOTS_PER_GROUP, SlotHandle, Slots
from asyncrl.workers.compactor import Compactor
from asyncrl.workers.component import Component, ComponentSpec, Emit, Fault, Games, Healthy, StageTimer, Unclosed

logger = logging.getLogger(__name__)


class LearnerLink(Protocol):
    """A rollout worker's connection to a learner: sends full slots and receives free ones."""

    def send(self, handle: SlotHandle, /) -> None: ...

    def poll(self, timeout: float, /) -> bool: ...

    def recv(self) -> SlotHandle: ...

    def fileno(self) -> int: ...


class InferenceClient(Protocol):
    def request(self, policy: int, request: Request) -> None: ...

    def take_responses(self, timeout: float) -> list[tuple[int, int]]:
        """The policy and slot of each request that now has its actions written in."""


class CentralInference:
    """Sends requests to inference workers. While one group waits for them, the rollout worker steps its other one."""

    def __init__(self, requests: Mapping[int, Queue], responses: Queue) -> None:
        self._requests, self._responses = requests, responses

    def request(self, policy: int, request: Request) -> None:
        self._requests[policy].put(tuple(request))

    def take_responses(self, timeout: float) -> list[tuple[int, int]]:
        return self._responses.take_all(timeout)


class LocalInference:
    """Calls each policy's `act` in this process."""

    def __init__(self, acts: Mapping[int, Callable[[list[Request]], None]]) -> None:
        self._acts = acts
        self._requests: dict[int, list[Request]] = {}

    def request(self, policy: int, request: Request) -> None:
        self._requests.setdefault(policy, []).append(request)

    def take_responses(self, timeout: float) -> list[tuple[int, int]]:
        pending, self._requests = self._requests, {}
        for policy, requests in pending.items():
            self._acts[policy](requests)
        return [(policy, request.slot) for policy, requests in pending.items() for request in requests]


@dataclass(frozen=True)
class PolicyChannel:
    """A rollout worker's link to one policy. The learner posts the reward `shaping`, if that can change."""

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
    responses: Queue


@dataclass(frozen=True)
class CentralRolloutSpec(ComponentSpec[CentralRolloutHandles]):
    """A rollout worker that gets its actions from inference workers."""

    sampling: SamplingSpec

    def build(self, handles: CentralRolloutHandles, emit: Emit) -> Component:
        inference = CentralInference(handles.requests, handles.responses)
        return RolloutWorker(self.sampling, handles.channels, handles.broadcast, inference, StageTimer(emit), emit)


@dataclass
class _SlotWriter:
    """Fills the slots of one policy's agents in a group of envs."""

    policy: int
    channel: PolicyChannel
    free: deque[int]
    next_inputs: Timestep
    """Timestep 0 of the next trajectory."""
    slot: int = -1
    shaping_seen: int = -1


@dataclass
class _Group:
    envs: EnvBatch
    writers: list[_SlotWriter]
    timesteps: list[tuple[Timestep, ...]] = field(default_factory=list)
    """For each time index, every policy's timestep. Empty between trajectories."""
    t: int = 0
    pending_requests: int = 0
    faults_at_start: int = 0
    broadcast_seen: int = -1
    compactor: Compactor | None = None
    """Set if envs can wait. The slot's timesteps are then a ring buffer, until the compactor is full."""
    turns: TurnBasedBatch | None = None
    """The envs, if they are turn-based. The slot's timesteps then only carry requests, until that batch is full."""


class RolloutWorker(Component):
    """Steps each group of envs once every policy that plays in it has acted. `channels` are by policy."""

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
        self._faults, self._reported_healthy = 0, False
        self._timesteps: dict[tuple[int, int], list[Timestep]] = {}
        self._groups: list[_Group] = []
        self._groups_by_policy: dict[tuple[int, int], tuple[_Group, _SlotWriter]] = {}
        """By policy, and the group's number among that policy's."""
        for channel in channels.values():
            drain(channel.learner)
        self._first_env = shards[0].envs.start
        # In synchronous mode, the order in which groups are stepped must not decide what their envs draw.
        self._group_seed = seed if synchronous and len(shards) > 1 else None
        emit(Unclosed(range(self._first_env, shards[-1].envs.stop)))
        try:
            for shard in shards:
                seed_globals(derive_seed(seed, "building envs", shard.envs.start))
                writers = [
                    _SlotWriter(
                        policy,
                        channels[policy],
                        deque(channels[policy].slots.reclaim(number, 1 if synchronous else SLOTS_PER_GROUP)),
                        empty_timestep(input_fields(spaces[policy]), len(agents)),
                    )
                    for policy, number, agents in shard.groups
                ]
                envs = open_shard(
                    spec.env_spec, [spaces[w.policy] for w in writers], shard, seed, self._on_fault, spec.reward_scale
                )
                self._groups.append(group := _Group(envs, writers))
                self._groups_by_policy |= {
                    key[:2]: (group, writer) for key, writer in zip(shard.groups, writers, strict=True)
                }
                self._poll_broadcasts(group)
                if envs.waited is not None:
                    slots, number = writers[0].channel.slots, shard.groups[0][1]
                    group.compactor = Compactor(slots.trajectory(number * SLOTS_PER_GROUP), slots.live_state(number))
                if isinstance(envs, TurnBasedBatch):
                    group.turns = envs
                    envs.allocate([channels[p].slots.trajectory(n * SLOTS_PER_GROUP) for p, n, _ in shard.groups])
                seed_globals(derive_seed(seed, "stepping envs", shard.envs.start))  # an env may have imported torch
                envs.reset_groups([writer.next_inputs for writer in writers])
        except BaseException:
            self.close()
            raise

    def step(self, timeout: float) -> None:
        idle = [group for group in self._groups if not group.timesteps]
        if idle:
            blocked = len(idle) == len(self._groups) and not any(map(_may_begin, idle))
            self._receive_free_slots(timeout if blocked else 0)
            for group in filter(_may_begin, idle):
                self._begin_trajectory(group)
            if not any(group.timesteps for group in self._groups):
                return
        for policy, slot in self._inference.take_responses(timeout):
            group, _ = self._groups_by_policy[policy, Slots.group_of(slot)]
            group.pending_requests -= 1
            if not group.pending_requests:
                self._advance(group)

    def finish(self) -> None:
        self._timer.flush()

    def close(self) -> None:
        for group in reversed(self._groups):
            group.envs.close(self._on_closed)
        self._on_closed(range(self._first_env, self._first_env), None)  # those that were never built

    def _on_closed(self, envs: range, error: str | None) -> None:
        with contextlib.suppress(OSError):  # the main process may be gone
            if error:
                logger.warning(f"Closing env {envs[0]} failed: {error}")
            self._emit(Unclosed(range(self._first_env, envs.start)))

    def _receive_free_slots(self, timeout: float) -> None:
        if timeout:
            links: list[Any] = [channel.learner for channel in self._channels.values()]
            wait(links, timeout)
        for policy, channel in self._channels.items():
            while channel.learner.poll(0):
                if not channel.slots.is_stale(handle := channel.learner.recv()):
                    self._groups_by_policy[policy, Slots.group_of(handle.slot)][1].free.append(handle.slot)

    def _poll_broadcasts(self, group: _Group) -> None:
        group.broadcast_seen, attributes = self._broadcast.poll(group.broadcast_seen)
        if attributes:
            group.envs.set_attributes(attributes)
        for number, writer in enumerate(group.writers):
            if writer.channel.shaping:
                writer.shaping_seen, shaping = writer.channel.shaping.poll(writer.shaping_seen)
                if shaping:
                    group.envs.set_shaping(number, shaping)

    def _begin_trajectory(self, group: _Group) -> None:
        self._poll_broadcasts(group)
        for writer in group.writers:
            slots, writer.slot = writer.channel.slots, writer.free.popleft()
            if (key := (writer.policy, writer.slot)) not in self._timesteps:
                state = {STATE: slots.live_state(Slots.group_of(writer.slot))} if group.turns else {}
                self._timesteps[key] = [timestep | state for timestep in slots.timesteps(writer.slot)]
            for name, values in writer.next_inputs.items():
                self._timesteps[key][0][name][:] = values
            slots.trajectory(writer.slot)[STATE][:] = slots.live_state(Slots.group_of(writer.slot))
        by_policy = [self._timesteps[writer.policy, writer.slot] for writer in group.writers]
        group.timesteps = list(zip(*by_policy, strict=True))
        group.t, group.faults_at_start = 0, self._faults
        self._request_actions(group)

    def _request_actions(self, group: _Group) -> None:
        writers = group.writers
        if group.turns:
            counts = group.turns.write_inputs(group.timesteps[group.t % len(group.timesteps)])
            for writer, count in zip(writers, counts, strict=True):
                writer.channel.slots.acting(Slots.group_of(writer.slot))[:] = count
            writers = list(itertools.compress(writers, counts))
        group.pending_requests = len(writers)
        for writer in writers:
            self._inference.request(writer.policy, Request(writer.slot, group.t))

    def _advance(self, group: _Group) -> None:
        started = time.perf_counter()
        if self._group_seed is not None:
            writer = group.writers[0]
            turn = writer.policy, writer.slot, writer.channel.slots.generation(writer.slot), group.t
            seed_globals(hash((self._group_seed, *turn)) % 2**32)
        length = len(group.timesteps)
        timesteps, next_timesteps = group.timesteps[group.t % length], group.timesteps[(group.t + 1) % length]
        group.envs.step_groups(timesteps, next_timesteps)
        group.t += 1
        if group.compactor:
            assert group.envs.waited is not None
            group.compactor.add(timesteps[0], group.envs.waited)
        self._timer.add("env", started)
        buffer = group.compactor or group.turns
        if not (buffer.full if buffer else group.t == length - 1):
            self._request_actions(group)
            return
        group.timesteps = []
        if group.compactor:
            [writer] = group.writers
            next_timesteps = ({name: next_timesteps[0][name].copy() for name in writer.next_inputs},)
            group.compactor.move_to(writer.channel.slots.trajectory(writer.slot), next_timesteps[0])
        if group.turns:
            group.turns.move_to([writer.channel.slots.trajectory(writer.slot) for writer in group.writers])
        if results := group.envs.take_results():
            self._emit(Games(results))
        for writer, last in zip(group.writers, next_timesteps, strict=True):
            # The learner only reads a slot, so its last timestep is unchanged until this group writes there again.
            writer.next_inputs = {name: last[name] for name in writer.next_inputs}
            writer.channel.learner.send(writer.channel.slots.submit(writer.slot))
        if not self._reported_healthy and self._faults == group.faults_at_start:
            self._reported_healthy = True
            self._emit(Healthy())

    def _on_fault(self, text: str) -> None:
        self._faults, self._reported_healthy = self._faults + 1, False
        self._emit(Fault(text))


def _may_begin(group: _Group) -> bool:
    return all(writer.free for writer in group.writers)
