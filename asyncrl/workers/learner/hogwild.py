"""Hogwild placement: each rollout worker trains on its own trajectories, and the learner only keeps the books."""

import copy
import dataclasses
import time
from typing import Any

import torch

from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners.base import BaseAlgorithm
from asyncrl.learners.communicator import HogwildCommunicator
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.slots import SlotHandle, Slots
from asyncrl.system import heartbeat
from asyncrl.system.torch_defaults import training_defaults
from asyncrl.workers.component import StageTimer
from asyncrl.workers.learner.worker import LearnerWorker
from asyncrl.workers.receiver import Trajectory


def hogwild_layout(algorithm: BaseAlgorithm[Any]) -> dict[str, FieldSpec]:
    shared = HogwildCommunicator.layout(algorithm.empty_model(), algorithm.config)
    return shared | {"learning_rate": FieldSpec((), "float64"), "version": FieldSpec((), "int64")}


class Replica:
    """Stands in for a rollout worker's link to the learner, and trains on each slot before passing it on.

    It is also where the worker's actor gets its weights: they are copied once for each rollout.
    """

    @training_defaults()
    def __init__(
        self,
        algorithm: BaseAlgorithm[Any],
        envs: int,
        shared: SharedArrays,
        slots: Slots,
        keeper: Any,
        timer: StageTimer,
    ) -> None:
        c = dataclasses.replace(algorithm.config, batch_size=envs * algorithm.config.rollout)
        self._shared, self._slots, self._keeper, self._timer = shared, slots, keeper, timer
        self.poll, self.recv, self.fileno = keeper.poll, keeper.recv, keeper.fileno
        self.model = algorithm.empty_model().place("cpu", c.precision, trainable=True)
        self._communicator = HogwildCommunicator(shared.arrays, shared.locked, founder=False)
        self._learner = type(algorithm)(c, algorithm.spaces).build_learner(self.model, self._communicator)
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
            self._shared["version"][...] += 1  # a lost count only blurs the policy lag; the keeper's count is exact
            self._keeper.send({name: float(value) for name, value in metrics.items()})
        self._stale = True
        self._keeper.send(handle)
        self._timer.add("learner", started)


class Keeper(LearnerWorker):
    """Counts the replicas' steps and updates, sets their learning rate, and saves what they share."""

    def __init__(self, *arguments: Any, shared: SharedArrays, **keywords: Any) -> None:
        self._shared, self._communicator = shared, HogwildCommunicator(shared.arrays, shared.locked, founder=True)
        super().__init__(*arguments, weights=None, communicator=self._communicator, **keywords)  # type: ignore[misc]
        self._timer = StageTimer(lambda _: None)  # the learner's stage is timed in the replicas
        shared["version"][...], shared["learning_rate"][...] = self._learner.updates, self._rate

    def _take(self, trajectory: Trajectory) -> None:
        self._progress.add(trajectory)
        self._shared["learning_rate"][...] = self._learning_rate()

    def _hear(self, message: dict[str, float]) -> None:
        self._log.add(dict(zip(message, torch.tensor(list(message.values())), strict=True)))
        self._learner.updates += 1

    def _contents(self) -> Checkpoint:
        with self._communicator.turn():
            self._communicator.pull()
            return copy.deepcopy(super()._contents())
