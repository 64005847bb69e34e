"""Inference: chooses actions for rows that are waiting in the slots."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError
from asyncrl.core.trajectory import STATE, input_fields
from asyncrl.learners.base import BaseAlgorithm
from asyncrl.models.model import Model
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.shared_mem.queues import Queue, Request
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.system import machine
from asyncrl.system.torch_defaults import float32_default
from asyncrl.workers.component import Component, ComponentSpec, Emit, Healthy, StageTimer
from asyncrl.workers.forward import EagerForward, GraphedForward
from asyncrl.workers.rollout import LocalInference, PolicyChannel, RolloutWorker, SamplingSpec
from asyncrl.workers.weight_sync import WeightSync

_FEW_GROUPS, _SHARE_OF_A_TURN, _MOST_GATHERING_SEC = 8, 0.1, 0.02


class WeightSource(Protocol):
    version: int

    def fetch(self) -> None:
        """Bring the model up to date, if that can be done now."""


def acting_precision(config: Config, device: str) -> str:
    """A GPU's bf16 would be emulated, slowly, by actors on a CPU that lacks it."""
    return config.precision if device == config.device or machine.cpu_has_bf16() else "fp32"


@dataclass(frozen=True)
class ActorSpec:
    algorithm: BaseAlgorithm[Any]
    seed: int
    """Of the actions."""

    def build(self, device: str, weights: Weights, slots: Slots, timer: StageTimer) -> "Actor":
        """With a copy of the policy that follows the learner's published weights."""
        precision = acting_precision(self.algorithm.config, device)
        model = self.algorithm.empty_model().place(device, precision, trainable=False)
        return Actor(self.algorithm, model, WeightSync(model, weights), self.seed, slots, timer)


class Actor:
    """Runs the policy. Recurrent state is in the slots, not here."""

    def __init__(
        self,
        algorithm: BaseAlgorithm[Any],
        model: Model,
        source: WeightSource,
        seed: int,
        slots: Slots,
        timer: StageTimer,
    ) -> None:
        self._algorithm, self._model, self._source = algorithm, model, source
        self._seed, self._slots, self._timer = seed, slots, timer
        device = model.device
        self._generator = torch.Generator(device).manual_seed(seed)
        self._forward: EagerForward | GraphedForward = EagerForward(self._act)
        if device.type != "cpu":
            # A graph would replay whatever a user's Python did on its first call.
            built_in = algorithm.config.spec.objective != "custom" and not algorithm.config.encoder
            self._forward = GraphedForward(self._act, device, self._generator, built_in)
        self.joins_requests = algorithm.config.async_rl
        self._inputs = [*input_fields(algorithm.spaces), STATE]
        self._rows: dict[int, list[dict[str, np.ndarray]]] = {}

    def act(self, requests: list[Request]) -> None:
        """Fill in the requests' rows, and advance their groups' state."""
        started = time.perf_counter()
        self._source.fetch()
        if self.joins_requests:
            self._act_together(requests)
        else:  # neither a row's batch nor its noise may depend on which process met it, or when
            for slot, t in requests:
                self._generator.manual_seed(hash((self._seed, slot, self._slots.generation(slot), t)))
                self._act_together([Request(slot, t)])
        self._timer.add("inference", started)

    def _act_together(self, requests: list[Request]) -> None:
        rows = [self._rows_of(slot)[t % (self._slots.rollout + 1)] for slot, t in requests]
        with torch.inference_mode(), float32_default():
            columns = self._forward({name: [row[name] for row in rows] for name in self._inputs})
        if self._algorithm.spaces.continuous_size and not np.isfinite(columns["action"]).all():
            raise RunError(
                "The network gave an action that is NaN or infinite, which no env was given. "
                "Lower --learning_rate, or scale down very large observations."
            )
        start = 0
        for row in rows:
            own = slice(start, start := start + len(row[STATE]))
            for name, values in columns.items():
                row[name][:] = values[own]
            row["policy_version"][:] = self._source.version

    def _act(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = {name: x.unsqueeze(0) for name, x in inputs.items() if name != STATE}
        outputs, state = self._algorithm.act(self._model, rows, inputs[STATE], self._generator)
        return {name: x.squeeze(0) for name, x in outputs.items()} | {STATE: state}

    def _rows_of(self, slot: int) -> list[dict[str, np.ndarray]]:
        if slot not in self._rows:
            state = {STATE: self._slots.live_state(Slots.group_of(slot))}
            self._rows[slot] = [row | state for row in self._slots.rows(slot)]
        return self._rows[slot]


class InferenceWorker(Component):
    """Central inference: batches whatever requests are waiting. `answers` is the queue of each group's worker."""

    def __init__(
        self,
        policy: int,
        actor: Actor,
        requests: Queue,
        answers: list[Queue],
        rollout: int,
        timer: StageTimer,
        emit: Emit,
    ) -> None:
        self._policy = policy
        self._actor, self._requests, self._answers, self._timer = actor, requests, answers, timer
        self._last_row, self._emit, self._proven = rollout - 1, emit, False
        self._asked_at: dict[int, float] = {}

    def step(self, timeout: float) -> None:
        if requests := self._requests.take_all(timeout):
            if pause := self._time_to_gather(requests):
                time.sleep(pause)
                requests += self._requests.take_all(0)
            self._asked_at |= dict.fromkeys((Slots.group_of(slot) for slot, _ in requests), time.perf_counter())
            self._actor.act(requests)
            for slot, _ in requests:
                self._answers[Slots.group_of(slot)].put((self._policy, slot))
            if not self._proven and any(t == self._last_row for _, t in requests):
                self._proven = True
                self._emit(Healthy())

    def finish(self) -> None:
        self._timer.flush()

    def _time_to_gather(self, requests: list[Request]) -> float:
        """With many groups, each would get a pass of its own. A worker has its other group to step meanwhile."""
        slot, t = requests[0]
        few = self._actor.joins_requests and len(requests) < len(self._answers) // _FEW_GROUPS
        if not few or t == 0:  # before row 0 it may have been idle
            return 0.0
        now = time.perf_counter()
        return min((now - self._asked_at.get(Slots.group_of(slot), now)) * _SHARE_OF_A_TURN, _MOST_GATHERING_SEC)


@dataclass(frozen=True)
class InferenceHandles:
    slots: Slots
    weights: Weights
    requests: Queue
    answers: list[Queue]


@dataclass(frozen=True)
class InferenceSpec(ComponentSpec[InferenceHandles]):
    policy: int
    actor: ActorSpec

    def build(self, handles: InferenceHandles, emit: Emit) -> InferenceWorker:
        timer, slots = StageTimer(emit), handles.slots
        actor = self.actor.build(self.actor.algorithm.config.device, handles.weights, slots, timer)
        return InferenceWorker(self.policy, actor, handles.requests, handles.answers, slots.rollout, timer, emit)


@dataclass(frozen=True)
class LocalRolloutHandles:
    channels: Mapping[int, PolicyChannel]
    broadcast: Broadcast
    weights: Mapping[int, Weights | SharedArrays]


@dataclass(frozen=True)
class LocalRolloutSpec(ComponentSpec[LocalRolloutHandles]):
    """A rollout worker that runs each of its policies itself, on the CPU."""

    sampling: SamplingSpec
    actors: Mapping[int, ActorSpec]

    def build(self, handles: LocalRolloutHandles, emit: Emit) -> Component:
        timer, acts = StageTimer(emit), {}
        for policy, weights in handles.weights.items():
            assert isinstance(weights, Weights)
            acts[policy] = self.actors[policy].build("cpu", weights, handles.channels[policy].slots, timer).act
        return RolloutWorker(self.sampling, handles.channels, handles.broadcast, LocalInference(acts), timer, emit)
