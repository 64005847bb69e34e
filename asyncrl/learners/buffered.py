"""A learner that trains on batches of whole trajectories, from the circular buffer."""

from collections.abc import Mapping

import numpy as np

from asyncrl.config.settings import Config
from asyncrl.learners.base import Learner
from asyncrl.learners.batches import Batcher, CircularBuffer
from asyncrl.learners.optimizers import make_optimizer
from asyncrl.learners.team import Team
from asyncrl.models.model import Model


class BufferedLearner(Learner):
    def __init__(self, model: Model, team: Team, config: Config, width: int) -> None:
        """A batch holds the trajectories of `width` agents."""
        self._team, self._optimizer = team, make_optimizer(model, config)
        team.join(model, self._optimizer)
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
