"""The learner of one policy among several."""

import time
from typing import Any

from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.workers.component import Report
from asyncrl.workers.learner.pbt import Evolution, SearchSpace
from asyncrl.workers.learner.worker import LearnerWorker


class Member(LearnerWorker):
    """At its limit it stops learning, and waits for the runner to end the run.

    If it `shares_games` it hands its slots back meanwhile, so that the others can play on.
    """

    def __init__(self, *arguments: Any, shares_games: bool, **keywords: Any) -> None:
        self._shares_games, self._done = shares_games, False
        super().__init__(*arguments, **keywords)
        if shares_games and not self._checkpoints.newest_first():  # the others' evaluations need it
            self._saver.save()

    def step(self, timeout: float) -> None:
        if not self._done:
            super().step(timeout)
            self._done, self.finished = self.finished, False
            if self._done:
                self._saver.save()
                self._emit(Report(self._values(), reached=self._progress.reached()))
        elif not self._shares_games:
            time.sleep(timeout)
        if self._trained_enough and self._shares_games:
            self._receiver.discard(timeout)

    def _start_evaluation(self) -> None:
        if self._shares_games:
            self._saver.save()
        super()._start_evaluation()


class EvolvingMember(Member):
    def __init__(
        self, *arguments: Any, genes: SearchSpace, board: SharedArrays, shaping: Broadcast, **keywords: Any
    ) -> None:
        self._genes, self._board, self._shaping = genes, board, shaping
        super().__init__(*arguments, **keywords)

    def _restore(self, saved: Checkpoint | None) -> None:
        super()._restore(saved)
        self._evolution = Evolution(self._config, self._policy, self._genes, self._board, self._progress, self._emit)
        self._evolution.start(saved.get("pbt") if saved else None)
        self._apply_genes()

    def _train(self, timeout: float) -> None:
        super()._train(timeout)
        if self._trained_enough:
            return
        self._evolution.enter_if_due(self._saver.save)
        if self._evolution.may_review() and self._settled():
            if donor := self._evolution.review():
                self._model.load_state_dict(donor["model"])
                self._learner.take_over(donor["learner"])
                self._progress.take_scores_of(donor["progress"])
                self._publish()
            self._apply_genes()

    def _apply_genes(self) -> None:
        self._config = self._evolution.config()
        self._learner.retune(self._config)
        if shaping := self._evolution.shaping():
            self._shaping.post(shaping)

    def _values(self) -> dict[str, Any]:
        return super()._values() | self._evolution.metrics()

    def _contents(self) -> Checkpoint:
        return super()._contents() | {"pbt": self._evolution.state_dict()}
