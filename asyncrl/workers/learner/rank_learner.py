"""The learner of one rank.

The ranks meet before every update, and a few times a second while they wait for data. Whether to update, the totals,
the learning rate and the end of the run all follow from what was said there, so they are the same on every rank.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from asyncrl.learners.base import BaseAlgorithm
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.progress import Progress
from asyncrl.system.heartbeat import clock
from asyncrl.system.ranks import Rank
from asyncrl.workers.component import Notice
from asyncrl.workers.learner.distributed import DistributedCommunicator, RankLost
from asyncrl.workers.learner.host_copy import HostCopy
from asyncrl.workers.learner.worker import LearnerWorker

_MEET_EVERY_SEC = 0.25


class RankLearner(LearnerWorker):
    def __init__(self, algorithm: BaseAlgorithm[Any], *arguments: Any, rank: Rank, **keywords: Any) -> None:
        self._rank, self._communicator = rank, DistributedCommunicator(rank, algorithm.config)
        keywords["communicator"] = self._communicator
        self._host_copy: HostCopy | None = None
        try:
            super().__init__(algorithm, *arguments, **keywords)
        except BaseException:
            self._communicator.close()
            raise
        self._untold = self._progress.fresh()
        self._met_at: float | None = None
        self._all_ready = self._parted = False
        if rank.index == 0 and self._communicator.can_block_device:
            self._host_copy = HostCopy(self._checkpoints)

    def step(self, timeout: float) -> None:
        with self._saving_if_lost():
            super().step(timeout)

    def save(self) -> None:
        with self._watched():
            super().save()

    def finish(self) -> None:
        with self._saving_if_lost():
            try:
                if not (self._trained_enough or self._parted):
                    self._meet(leaving=True)
            except RankLost:
                if self._communicator.can_block_device:
                    raise
            super().finish()

    def close(self) -> None:
        if self._host_copy:
            self._host_copy.close()
        super().close()
        self._communicator.close()

    def _contents(self) -> Checkpoint:
        contents = super()._contents()
        return self._host_copy.read(contents) if self._host_copy else contents

    def _read(self, checkpoint: Path | None) -> Checkpoint | None:
        return self._communicator.checkpoint_of_rank_0(super()._read(checkpoint))

    def _may_update(self) -> bool:
        if self._met_at is None:  # until now, the slowest rank was still starting
            self._meet()
            self._last_tick = None
        elif self._learner.ready() or self._progress.reached() or clock.read() - self._met_at >= _MEET_EVERY_SEC:
            self._meet()
        return self._all_ready and self._learner.ready()

    def _wants_data(self) -> bool:
        return not (self._learner.ready() or self._parted or self._progress.reached())

    def _ended_by(self) -> str | None:
        if self._parted:
            return "stopped"
        reached = self._progress.reached()
        return reached if reached == "train_for_seconds" or not self._all_ready else None

    def _tally(self) -> Progress:
        return self._untold

    def _before_new_steps(self) -> None:
        """That is at a meeting."""

    def _meet(self, leaving: bool = False) -> None:
        said = torch.tensor([self._learner.ready(), leaving, *self._untold.as_numbers()], dtype=torch.float64)
        host_copy = self._host_copy
        copied = host_copy.take(super()._contents()) if host_copy and host_copy.due() else None
        heard = self._communicator.gather(said).numpy()
        if host_copy and copied:  # only now is it certain that every rank took part in the updates that it holds
            host_copy.keep(copied)
        self._untold, self._met_at = self._progress.fresh(), clock.read()
        if heard[:, 2].any():
            super()._before_new_steps()
        for rank, numbers in enumerate(heard[:, 2:]):
            self._progress.add_numbers(numbers, rank)
        self._parted = bool(heard[:, 1].any())
        self._all_ready = bool(heard[:, 0].all()) and not self._parted
        if self._parted and not leaving:
            self._emit(Notice(f"Rank {heard[:, 1].argmax()} is stopping, and so the whole job is."))

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        return self._host_copy.watching() if self._host_copy else contextlib.nullcontext()

    @contextlib.contextmanager
    def _saving_if_lost(self) -> Iterator[None]:
        """On a CPU no gradient is applied before it is whole, so the weights are good. A GPU may never answer."""
        try:
            with self._watched():
                yield
        except RankLost as lost:
            self._emit(Notice(str(lost).partition(" That rank")[0]))  # torchrun's signal may hide the failure itself
            if self._host_copy:
                self._host_copy.save()
            elif not self._communicator.can_block_device:
                self.save()
            raise
