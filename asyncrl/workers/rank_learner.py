"""The learner of one rank.

The ranks meet before every update, and a few times a second while they wait for data. Whether to update, the totals,
the learning rate and the end of the run all follow from what was said there, so they are the same on every rank.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from asyncrl.learners.base import Algorithm
from asyncrl.pulse import clock
from asyncrl.ranks import Rank
from asyncrl.runs.checkpoints import Contents
from asyncrl.runs.progress import Progress
from asyncrl.workers.collective import RankLost, Ranks
from asyncrl.workers.component import Notice
from asyncrl.workers.learner import LearnerWorker

_MEET_EVERY_SEC = 0.25


class RankLearner(LearnerWorker):
    def __init__(self, algorithm: Algorithm[Any], *arguments: Any, rank: Rank, **keywords: Any) -> None:
        self._rank, self._team = rank, Ranks(rank, algorithm.config)
        keywords["team"] = self._team
        try:
            super().__init__(algorithm, *arguments, **keywords)
        except BaseException:
            self._team.close()
            raise
        self._untold = self._progress.fresh()
        self._met_at: float | None = None
        self._all_ready = self._parted = False

    def step(self, timeout: float) -> None:
        with self._saving_if_lost():
            super().step(timeout)

    def finish(self) -> None:
        if not (self._trained_enough or self._parted):
            with contextlib.suppress(RankLost):
                self._meet(leaving=True)
        super().finish()

    def close(self) -> None:
        super().close()
        self._team.close()

    def _read(self, checkpoint: Path | None) -> Contents | None:
        return self._team.checkpoint_of_rank_0(super()._read(checkpoint))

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
        heard = self._team.gather(said).numpy()
        self._untold, self._met_at = self._progress.fresh(), clock.read()
        if heard[:, 2].any():
            super()._before_new_steps()
        for rank, numbers in enumerate(heard[:, 2:]):
            self._progress.add_numbers(numbers, rank)
        self._parted = bool(heard[:, 1].any())
        self._all_ready = bool(heard[:, 0].all()) and not self._parted
        if self._parted and not leaving:
            self._emit(Notice(f"Rank {heard[:, 1].argmax()} is stopping, and so the whole job is."))

    @contextlib.contextmanager
    def _saving_if_lost(self) -> Iterator[None]:
        """No gradient is applied before it is whole, so the weights are good."""
        try:
            yield
        except RankLost as lost:
            self._emit(Notice(str(lost).partition(" That rank")[0]))  # torchrun's signal may hide the failure itself
            self.save()
            raise
