"""The coordinator of one rank under torchrun.

The ranks sync before every update, and a few times a second while they wait for data. Whether to update, the totals,
the learning rate and the end of the run all follow from the last sync, so they are the same on every rank.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from asyncrl.config.settings import Config
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.progress import Progress
from asyncrl.system.heartbeat import clock
from asyncrl.system.ranks import Rank
from asyncrl.workers.learner.coordinator import Coordinator
from asyncrl.workers.learner.distributed import DistributedCommunicator, RankLost
from asyncrl.workers.learner.host_copy import HostCopy
from asyncrl.workers.learner.worker import LearnerWorker

logger = logging.getLogger(__name__)

_SYNC_EVERY_SEC = 0.25


class RankCoordinator(Coordinator):
    communicator: DistributedCommunicator

    def __init__(self, rank: Rank, config: Config) -> None:
        self._rank, self.communicator = rank, DistributedCommunicator(rank, config)
        self._host_copy: HostCopy | None = None
        self._synced_at: float | None = None
        self._all_ready = self._any_stopping = False

    def load_checkpoint(self, path: Path | None) -> Checkpoint | None:
        return self.communicator.checkpoint_of_rank_0(super().load_checkpoint(path))

    def attach(self, worker: LearnerWorker) -> None:
        super().attach(worker)
        self._unsynced = worker.progress.fresh()
        if self._rank.index == 0 and self.communicator.can_block_device:
            self._host_copy = HostCopy(worker.spec.checkpoints)

    def may_update(self) -> bool:
        worker = self.worker
        if self._synced_at is None:  # until this returns, the slowest rank is still starting
            self._sync()
            worker.restart_clock()
        elif worker.learner.ready() or worker.progress.reached() or clock.read() - self._synced_at >= _SYNC_EVERY_SEC:
            self._sync()
        return self._all_ready and worker.learner.ready()

    def wants_data(self) -> bool:
        return not (self.worker.learner.ready() or self._any_stopping or self.worker.progress.reached())

    def local_progress(self) -> Progress:
        return self._unsynced

    def before_new_steps(self) -> None:
        """Schedules advance in a sync instead."""

    def stop_reason(self) -> str | None:
        if self._any_stopping:
            return "stopped"
        reached = self.worker.progress.reached()
        return reached if reached == "train_for_seconds" or not self._all_ready else None

    def snapshot(self, build: Callable[[], Checkpoint]) -> Checkpoint:
        return self._host_copy.read(build()) if self._host_copy else build()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Save if a rank is lost. On a CPU the weights are good, as no partial gradient is applied. A GPU may hang."""
        try:
            with self._host_copy.watching() if self._host_copy else contextlib.nullcontext():
                yield
        except RankLost as lost:
            logger.warning(str(lost).partition(" That rank")[0])  # torchrun's signal may hide the failure itself
            if self._host_copy:
                self._host_copy.save()
            elif not self.communicator.can_block_device:
                self.worker.checkpointer.save_on_request()
            raise

    def before_finish(self) -> None:
        try:
            if not (self.worker.training_done or self._any_stopping):
                self._sync(stopping=True)
        except RankLost:
            if self.communicator.can_block_device:
                raise

    def close(self) -> None:
        if self._host_copy:
            self._host_copy.close()
        self.communicator.close()

    def _sync(self, stopping: bool = False) -> None:
        worker, host_copy = self.worker, self._host_copy
        status = torch.tensor([worker.learner.ready(), stopping, *self._unsynced.sync_vector()], dtype=torch.float64)
        copied = host_copy.take(worker.live_checkpoint()) if host_copy and host_copy.due() else None
        statuses = self.communicator.all_gather(status).numpy()
        ready, stops, progress = statuses[:, 0], statuses[:, 1], statuses[:, 2:]
        if host_copy and copied:  # only now is it certain that every rank took part in the updates that it holds
            host_copy.keep(copied)
        self._unsynced, self._synced_at = worker.progress.fresh(), clock.read()
        if progress[:, 0].any():  # some rank has new steps
            worker.advance_schedules()
        for rank, numbers in enumerate(progress):
            worker.progress.add_sync_vector(numbers, rank)
        self._any_stopping = bool(stops.any())
        self._all_ready = bool(ready.all()) and not self._any_stopping
        if self._any_stopping and not stopping:
            logger.info(f"Rank {stops.argmax()} is stopping, and so the whole job is.")
