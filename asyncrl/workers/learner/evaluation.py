"""The learner's side of evaluation during training.

The learner writes the weights to score as a whole checkpoint, the candidate, and keeps training. If they get the best
score, that same file becomes best.pt.
"""

import logging
from multiprocessing.connection import Connection
from typing import Any

from asyncrl.workers.component import Evaluated
from asyncrl.workers.learner.hook import Hook
from asyncrl.workers.learner.worker import LearnerWorker

logger = logging.getLogger(__name__)


class EvaluationHook(Hook):
    """If the policy `shares_games`, other policies' evaluations play against its latest checkpoint."""

    def __init__(self, worker: LearnerWorker, evaluator: Connection, shares_games: bool) -> None:
        assert worker.config.eval_every_steps
        self._worker, self._evaluator, self._shares_games = worker, evaluator, shares_games
        self._every, self._checkpoints = worker.config.eval_every_steps, worker.spec.checkpoints
        self._period, self._started_at = worker.progress.steps // self._every, worker.progress.steps
        self._warned_of_skipping = self._told_of_waiting = False
        self._running: dict[str, Any] | None = None
        """The state of training when the weights now being scored were taken."""
        self._score: float | None = None

    @property
    def pending(self) -> bool:
        return self._running is not None

    def metrics(self) -> dict[str, Any]:
        return {"eval_score_mean": self._score}

    def after_training(self) -> None:
        if self._worker.training_done:  # the last evaluation may take long
            self._worker.checkpointer.save()

    def after_step(self, timeout: float) -> None:
        worker = self._worker
        if self._collect(timeout if worker.training_done and self._running else 0):
            worker.checkpointer.save()  # so that a resume after a kill knows the score to beat
        if (worker.training_done or worker.idle) and self._is_due():
            self._start()

    def _is_due(self) -> bool:
        steps = self._worker.progress.steps
        if self._worker.training_done:
            return not self._running and steps > self._started_at
        if steps // self._every == self._period:
            return False
        if self._worker.receiver.holds_up_evaluation():
            if not self._told_of_waiting:
                self._told_of_waiting = True
                logger.info("An evaluation resets the tensor env, so each waits until every env has ended an episode.")
            return False
        self._period = steps // self._every
        if self._running and not self._warned_of_skipping:
            self._warned_of_skipping = True
            logger.warning(
                f"Skipping the evaluation at {steps:,} steps, and any more until the one at {self._started_at:,} "
                "has ended. Raise --eval_every_steps, or play fewer episodes."
            )
        return not self._running

    def _start(self) -> None:
        worker, progress = self._worker, self._worker.progress
        self._started_at, self._warned_of_skipping = progress.steps, False
        if self._shares_games:
            worker.checkpointer.save()
        with worker.checkpointer.tolerating_disk_errors():
            self._checkpoints.save_candidate(worker.checkpoint())
            self._evaluator.send(self._checkpoints.candidate)
            self._running = {
                "steps": progress.steps,
                "frames": progress.frames,
                "episodes": progress.episodes,
                "elapsed": progress.seconds,
                "policy": worker.spec.policy,
                "updates": worker.learner.updates,
                **worker.update_log.take_means(),
            }

    def _collect(self, timeout: float) -> bool:
        """Receive a result, if there is one, and return whether it is a new best."""
        if not self._evaluator.poll(timeout):
            return False
        scores, training = self._evaluator.recv(), self._running
        if not training or (scores and scores["steps"] != training["steps"]):  # left over from around a restart
            return False
        self._running = None
        if not scores:
            return False
        self._score = scores["mean"]
        self._worker.emit(Evaluated(training, scores))
        return self._worker.progress.claim_best(self._checkpoints.promote_candidate, evaluated=scores["mean"])
