"""Inference: chooses actions for the timesteps that are waiting in the slots."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError
from asyncrl.core.trajectory import STATE, input_fields
from asyncrl.graphs.step import Capture
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.learner import may_capture
from asyncrl.models.model import Model
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.shared_mem.queues import Queue, Request
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.system import machine
from asyncrl.workers.component import Component, ComponentSpec, Emit, Healthy, StageTimer
from asyncrl.workers.forward import CpuForward, DeviceForward, acting, static_act
from asyncrl.workers.rollout import LocalInference, PolicyChannel, RolloutWorker, SamplingSpec
from asyncrl.workers.weight_sync import WeightSync

_SMALL_BATCH_DIVISOR = 8
"""A batch with fewer requests than the number of groups divided by this waits for more."""
_WAIT_FRACTION, _MAX_WAIT_SEC = 0.1, 0.02
"""That wait, as a fraction of the time since the group's last request, and its limit."""


class WeightSource(Protocol):
    version: int

    def fetch(self) -> None:
        """Bring the model up to date, if that can be done now."""


def acting_precision(config: Config, device: str) -> str:
    """A GPU's bf16 would be emulated, slowly, by actors on a CPU that lacks it."""
    return config.precision if device == config.device or machine.cpu_has_bf16() else "fp32"


@dataclass(frozen=True)
class PolicyRunnerSpec:
    algorithm: AlgorithmImplementation[Any]
    seed: int
    """For sampling actions."""

    def build(self, device: str, weights: Weights, slots: Slots, timer: StageTimer) -> "PolicyRunner":
        """An actor whose copy of the policy follows the learner's published weights."""
        precision = acting_precision(self.algorithm.config, device)
        model = self.algorithm.empty_model().place(device, precision, trainable=False)
        return PolicyRunner(self.algorithm, model, WeightSync(model, weights), self.seed, slots, timer)


class PolicyRunner:
    """Runs the policy. Recurrent state is in the slots, not here."""

    def __init__(
        self,
        algorithm: AlgorithmImplementation[Any],
        model: Model,
        source: WeightSource,
        seed: int,
        slots: Slots,
        timer: StageTimer,
    ) -> None:
        self._algorithm, self._source = algorithm, source
        self._seed, self._slots, self._timer = seed, slots, timer
        device = model.device
        self._generator = torch.Generator(device).manual_seed(seed)
        captures = may_capture(model, algorithm.config) and algorithm.acts_statically(model)
        capture = Capture("Inference", captures, check=not algorithm.hogwild)
        step = static_act(acting(algorithm, model, self._generator), device, capture, lambda: source.version)
        self._forward = CpuForward(step) if device.type == "cpu" else DeviceForward(step, device)
        self.batches_requests = algorithm.config.async_rl
        self._inputs = [*input_fields(algorithm.spaces), STATE]
        self._timesteps: dict[int, list[dict[str, np.ndarray]]] = {}
        self._acting: dict[int, np.ndarray] = {}

    def act(self, requests: list[Request]) -> None:
        """Write the policy's outputs into the requested timesteps, and advance their groups' recurrent state."""
        started = time.perf_counter()
        self._source.fetch()
        if self.batches_requests:
            self._act_on_batch(requests)
        else:  # neither a timestep's batch nor its noise may depend on which process serves it, or when
            for slot, t in requests:
                self._generator.manual_seed(hash((self._seed, slot, self._slots.generation(slot), t)))
                self._act_on_batch([Request(slot, t)])
        self._timer.add("inference", started)

    def _act_on_batch(self, requests: list[Request]) -> None:
        timesteps = [self._timestep(slot, t) for slot, t in requests]
        outputs = self._forward({name: [timestep[name] for timestep in timesteps] for name in self._inputs})
        if self._algorithm.spaces.continuous_size and not np.isfinite(outputs["action"]).all():
            raise RunError(
                "The network gave an action that is NaN or infinite, and it was not sent to the env. "
                "Lower --learning_rate, or scale down very large observations."
            )
        start = 0
        for timestep in timesteps:
            span = slice(start, start := start + len(timestep[STATE]))
            for name, values in outputs.items():
                timestep[name][:] = values[span]
            timestep["policy_version"][:] = self._source.version

    def _timestep(self, slot: int, t: int) -> dict[str, np.ndarray]:
        if slot not in self._timesteps:
            state = {STATE: self._slots.live_state(group := Slots.group_of(slot))}
            self._timesteps[slot] = [timestep | state for timestep in self._slots.timesteps(slot)]
            self._acting[slot] = self._slots.acting(group)
        timestep, count = self._timesteps[slot][t % (self._slots.rollout + 1)], self._acting[slot].item()
        return {name: x[:count] for name, x in timestep.items()} if count else timestep


class InferenceWorker(Component):
    """Central inference: batches whatever requests are waiting. `responses` is the queue of each group's worker."""

    def __init__(
        self,
        policy: int,
        actor: PolicyRunner,
        requests: Queue,
        responses: list[Queue],
        rollout: int,
        timer: StageTimer,
        emit: Emit,
    ) -> None:
        self._policy = policy
        self._actor, self._requests, self._responses, self._timer = actor, requests, responses, timer
        self._last_t, self._emit, self._reported_healthy = rollout - 1, emit, False
        self._requested_at: dict[int, float] = {}

    def step(self, timeout: float) -> None:
        if requests := self._requests.take_all(timeout):
            if pause := self._batching_delay(requests):
                time.sleep(pause)
                requests += self._requests.take_all(0)
            self._requested_at |= dict.fromkeys((Slots.group_of(slot) for slot, _ in requests), time.perf_counter())
            self._actor.act(requests)
            for slot, _ in requests:
                self._responses[Slots.group_of(slot)].put((self._policy, slot))
            if not self._reported_healthy and any(t >= self._last_t for _, t in requests):
                self._reported_healthy = True
                self._emit(Healthy())

    def finish(self) -> None:
        self._timer.flush()

    def _batching_delay(self, requests: list[Request]) -> float:
        """Seconds to wait for more requests, so that many groups do not each get a forward pass of their own.

        The wait costs little, since a rollout worker has its other group to step meanwhile.
        """
        slot, t = requests[0]
        small = self._actor.batches_requests and len(requests) < len(self._responses) // _SMALL_BATCH_DIVISOR
        if not small or t == 0:  # before timestep 0 the group may have been idle
            return 0.0
        now = time.perf_counter()
        return min((now - self._requested_at.get(Slots.group_of(slot), now)) * _WAIT_FRACTION, _MAX_WAIT_SEC)


@dataclass(frozen=True)
class InferenceHandles:
    slots: Slots
    weights: Weights
    requests: Queue
    responses: list[Queue]


@dataclass(frozen=True)
class InferenceSpec(ComponentSpec[InferenceHandles]):
    policy: int
    actor: PolicyRunnerSpec

    def build(self, handles: InferenceHandles, emit: Emit) -> InferenceWorker:
        timer, slots = StageTimer(emit), handles.slots
        actor = self.actor.build(self.actor.algorithm.config.device, handles.weights, slots, timer)
        return InferenceWorker(self.policy, actor, handles.requests, handles.responses, slots.rollout, timer, emit)


@dataclass(frozen=True)
class LocalRolloutHandles:
    channels: Mapping[int, PolicyChannel]
    broadcast: Broadcast
    weights: Mapping[int, Weights | SharedArrays]


@dataclass(frozen=True)
class LocalRolloutSpec(ComponentSpec[LocalRolloutHandles]):
    """A rollout worker that runs each of its policies itself, on the CPU."""

    sampling: SamplingSpec
    actors: Mapping[int, PolicyRunnerSpec]

    def build(self, handles: LocalRolloutHandles, emit: Emit) -> Component:
        timer, acts = StageTimer(emit), {}
        for policy, weights in handles.weights.items():
            assert isinstance(weights, Weights)
            acts[policy] = self.actors[policy].build("cpu", weights, handles.channels[policy].slots, timer).act
        return RolloutWorker(self.sampling, handles.channels, handles.broadcast, LocalInference(acts), timer, emit)
