"""A learner that trains on batches of whole trajectories, from the circular buffer."""

from collections.abc import Mapping

import numpy as np

from asyncrl.config.settings import Config
from asyncrl.learners.base import Learner
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batches import Batcher, CircularBuffer
from asyncrl.learners.optim import make_optimizer
from asyncrl.models.model import Model


class BufferedLearner(Learner):
    def __init__(self, model: Model, communicator: Communicator, config: Config, width: int) -> None:
        """A batch holds the trajectories of `width` agents."""
        self._communicator, self._optimizer = communicator, make_optimizer(model, config)
        communicator.join(model, self._optimizer)
        self._batcher = Batcher(width, self._optimizer.weights.device)
        self._buffer = CircularBuffer(config.circular_buffer_size, config.num_epochs, self._batcher.full)

    def retune(self, config: Config) -> None:
        self._optimizer.settings = config

    def ready(self) -> bool:
        return self._buffer.ready()

    def room(self) -> int:
        return self._batcher.room

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        self._batcher.add(trajectory)
