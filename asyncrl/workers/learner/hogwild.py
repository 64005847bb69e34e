"""Hogwild: each rollout worker trains on its own trajectories, and the learner worker only counts and saves."""

import copy
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch

from asyncrl.core.trajectory import FieldSpec
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.learners.communicator import HogwildCommunicator
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.slots import SlotHandle, Slots
from asyncrl.system import heartbeat
from asyncrl.system.torch_defaults import training_defaults
from asyncrl.workers.component import Component, Emit, StageTimer
from asyncrl.workers.inference import LocalRolloutHandles, LocalRolloutSpec, PolicyRunner
from asyncrl.workers.learner.coordinator import Coordinator
from asyncrl.workers.learner.worker import LearnerWorker
from asyncrl.workers.receiver import Trajectories
from asyncrl.workers.rollout import LocalInference, PolicyChannel, RolloutWorker


def hogwild_layout(algorithm: AlgorithmImplementation[Any]) -> dict[str, FieldSpec]:
    shared = HogwildCommunicator.layout(algorithm.empty_model(), algorithm.config)
    return shared | {"learning_rate": FieldSpec((), "float64"), "version": FieldSpec((), "int64")}


class Replica:
    """Stands in for a rollout worker's link to the learner, and trains on each slot before passing it on.

    The replica is also the actor's weight source: it copies the shared weights once for each rollout.
    """

    @training_defaults()
    def __init__(
        self,
        algorithm: AlgorithmImplementation[Any],
        envs: int,
        shared: SharedArrays,
        slots: Slots,
        link: Any,
        timer: StageTimer,
    ) -> None:
        c = dataclasses.replace(algorithm.config, batch_size=envs * algorithm.config.rollout)
        self._shared, self._slots, self._link, self._timer = shared, slots, link, timer
        self.poll, self.recv, self.fileno = link.poll, link.recv, link.fileno
        self.model = algorithm.empty_model().place("cpu", c.precision, trainable=True)
        self._communicator = HogwildCommunicator(shared.arrays, shared.locked, initializes=False)
        self._learner = build_learner(type(algorithm)(c, algorithm.spaces), self.model, self._communicator)
        self.version, self._stale = -1, True

    def fetch(self) -> None:
        if self._stale:
            self.version, self._stale = int(self._shared["version"]), False
            self._communicator.pull()

    @training_defaults()
    def send(self, handle: SlotHandle) -> None:
        started = time.perf_counter()
        self._learner.add(self._slots.trajectory(handle.slot))
        while self._learner.ready():
            heartbeat.beat()
            self._learner.updates = int(self._shared["version"])
            metrics = self._learner.update(float(self._shared["learning_rate"]))
            # Not atomic: a lost increment only blurs the policy lag. The learner worker's count is exact.
            self._shared["version"][...] += 1
            self._link.send((self._learner.capture.mode, {name: float(value) for name, value in metrics.items()}))
        self._stale = True
        self._link.send(handle)
        self._timer.add("learner", started)


class HogwildRolloutSpec(LocalRolloutSpec):
    """A rollout worker whose actor and learner share one replica of the model."""

    def build(self, handles: LocalRolloutHandles, emit: Emit) -> Component:
        timer, actor, channel, shared = StageTimer(emit), self.actors[0], handles.channels[0], handles.weights[0]
        assert isinstance(shared, SharedArrays)
        [shard] = self.sampling.shards
        replica = Replica(actor.algorithm, len(shard.groups[0].agents), shared, channel.slots, channel.learner, timer)
        act = PolicyRunner(actor.algorithm, replica.model, replica, actor.seed, channel.slots, timer).act
        channels = {0: PolicyChannel(channel.slots, replica)}
        return RolloutWorker(self.sampling, channels, handles.broadcast, LocalInference({0: act}), timer, emit)


class HogwildCoordinator(Coordinator):
    """Counts the replicas' steps and updates, sets their learning rate, and saves what they share."""

    communicator: HogwildCommunicator
    runs_updates = False

    def __init__(self, shared: SharedArrays) -> None:
        self._shared, self._update_mode = shared, "eager"
        self.communicator = HogwildCommunicator(shared.arrays, shared.locked, initializes=True)

    def attach(self, worker: LearnerWorker) -> None:
        super().attach(worker)
        self._shared["version"][...] = worker.learner.updates
        self._shared["learning_rate"][...] = worker.scheduled_learning_rate()

    def on_trajectory(self, trajectory: Trajectories) -> None:
        self._shared["learning_rate"][...] = self.worker.scheduled_learning_rate()

    def update_mode(self) -> str:
        return self._update_mode

    def on_message(self, message: tuple[str, dict[str, float]]) -> None:
        """The mode and metrics of a replica's update."""
        self._update_mode, metrics = message
        self.worker.update_log.add(dict(zip(metrics, torch.tensor(list(metrics.values())), strict=True)))
        self.worker.learner.updates += 1

    def refresh_weights(self) -> None:
        self.communicator.pull()

    def snapshot(self, build: Callable[[], Checkpoint]) -> Checkpoint:
        with self.communicator.locked():
            self.communicator.pull()
            return copy.deepcopy(build())
