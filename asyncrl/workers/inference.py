"""Inference: chooses actions for rows that are waiting in the slots."""

import time
from typing import Any, Protocol

import numpy as np
import torch

from asyncrl.errors import RunError
from asyncrl.learners.base import Algorithm
from asyncrl.models.model import Model
from asyncrl.shared_mem.queues import Queue, Request
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.trajectory import input_columns
from asyncrl.workers.component import Component, Emit, Healthy, Stopwatch
from asyncrl.workers.snapshot import Snapshot


class WeightSource(Protocol):
    version: int

    def fetch(self) -> None:
        """Bring the model up to date, if that can be done now."""


def follow(algorithm: Algorithm[Any], device: str, weights: Weights) -> tuple[Model, WeightSource]:
    """A copy of the policy that follows the learner's snapshot."""
    model = algorithm.empty_model().place(device, algorithm.config.precision, trainable=False)
    return model, Snapshot(model, weights)


class Actor:
    """Runs the policy. Recurrent state is in the slots, not here."""

    def __init__(
        self,
        algorithm: Algorithm[Any],
        model: Model,
        source: WeightSource,
        seed: int,
        slots: Slots,
        stopwatch: Stopwatch,
    ) -> None:
        self._algorithm, self._model, self._source = algorithm, model, source
        self._seed, self._slots, self._stopwatch = seed, slots, stopwatch
        self._device = next(model.parameters()).device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._inputs = list(input_columns(algorithm.spaces))
        self._trajectories: dict[int, dict[str, np.ndarray]] = {}

    def act(self, requests: list[Request]) -> None:
        """Fill in the requests' rows, and advance their groups' state."""
        started = time.perf_counter()
        self._source.fetch()
        if self._algorithm.config.async_rl:
            self._act_together(requests)
        else:  # neither a row's batch nor its noise may depend on which process met it, or when
            for slot, t in requests:
                self._generator.manual_seed(hash((self._seed, slot, self._slots.generation(slot), t)))
                self._act_together([Request(slot, t)])
        self._stopwatch.add("inference", started)

    def _act_together(self, requests: list[Request]) -> None:
        places = [(self._trajectory(slot), t) for slot, t in requests]
        states = [self._slots.live_state(Slots.group_of(slot)) for slot, _ in requests]
        with torch.inference_mode():
            rows = {name: self._gather([x[name][t : t + 1] for x, t in places], axis=1) for name in self._inputs}
            outputs, state = self._algorithm.act(self._model, rows, self._gather(states, axis=0), self._generator)
            columns = {name: x.cpu().numpy()[0] for name, x in outputs.items()}
            next_state = state.cpu().numpy()
        if self._algorithm.spaces.continuous_size and not np.isfinite(columns["action"]).all():
            raise RunError(
                "The network gave an action that is NaN or infinite, which no env was given. "
                "Lower --learning_rate, or scale down very large observations."
            )
        start = 0
        for (trajectory, t), live_state in zip(places, states, strict=True):
            own = slice(start, start + len(live_state))
            for name, values in columns.items():
                trajectory[name][t] = values[own]
            trajectory["policy_version"][t] = self._source.version
            live_state[:] = next_state[own]
            start = own.stop

    def _trajectory(self, slot: int) -> dict[str, np.ndarray]:
        if slot not in self._trajectories:
            self._trajectories[slot] = self._slots.trajectory(slot)
        return self._trajectories[slot]

    def _gather(self, parts: list[np.ndarray], axis: int) -> torch.Tensor:
        joined = torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts, axis))
        return joined if self._device.type == "cpu" else joined.to(self._device)


class InferenceWorker(Component):
    """Central inference: batches whatever requests are waiting. `answers` is the queue of each group's worker."""

    def __init__(
        self, actor: Actor, requests: Queue, answers: list[Queue], rollout: int, stopwatch: Stopwatch, emit: Emit
    ) -> None:
        self._actor, self._requests, self._answers, self._stopwatch = actor, requests, answers, stopwatch
        self._last_row, self._emit, self._proven = rollout - 1, emit, False

    def step(self, timeout: float) -> None:
        if requests := self._requests.take_all(timeout):
            self._actor.act(requests)
            for slot, _ in requests:
                self._answers[Slots.group_of(slot)].put(slot)
            if not self._proven and any(t == self._last_row for _, t in requests):
                self._proven = True
                self._emit(Healthy())

    def finish(self) -> None:
        self._stopwatch.flush()
