"""The learner's side of evaluation during training.

It writes the weights to score as a whole checkpoint, the candidate, and trains on. If they turn out to be the best,
that very file becomes best.pt.
"""

from multiprocessing.connection import Connection
from typing import Any

from asyncrl.config.settings import EvalSettings
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.runs.progress import Progress
from asyncrl.workers.component import Emit, Evaluated, Notice


class Evaluations:
    def __init__(
        self, settings: EvalSettings, evaluator: Connection, checkpoints: Checkpoints, progress: Progress, emit: Emit
    ) -> None:
        assert settings.eval_every_steps
        self._every, self._evaluator = settings.eval_every_steps, evaluator
        self._checkpoints, self._progress, self._emit = checkpoints, progress, emit
        self._period, self._started_at = progress.steps // self._every, progress.steps
        self._skipping = False
        self.under_way: dict[str, Any] | None = None
        """The state of training when the weights now being scored were taken."""
        self.score: float | None = None

    def due(self, final: bool) -> bool:
        steps = self._progress.steps
        if final:
            return not self.under_way and steps > self._started_at
        if steps // self._every == self._period:
            return False
        self._period = steps // self._every
        if self.under_way and not self._skipping:
            self._skipping = True
            self._emit(
                Notice(
                    f"Skipping the evaluation at {steps:,} steps, and any more until the one at {self._started_at:,} "
                    "has ended. Raise --eval_every_steps, or play fewer episodes."
                )
            )
        return not self.under_way

    def start(self, contents: Checkpoint, figures: dict[str, Any]) -> None:
        p = self._progress
        self._started_at, self._skipping = p.steps, False
        self._checkpoints.save_candidate(contents)
        self._evaluator.send(self._checkpoints.candidate)
        self.under_way = {"steps": p.steps, "frames": p.frames, "episodes": p.episodes, "elapsed": p.seconds, **figures}

    def collect(self, timeout: float) -> bool:
        """Take in a result, if there is one, and say whether it is a new best."""
        if not self._evaluator.poll(timeout if self.under_way else 0):
            return False
        scores, training = self._evaluator.recv(), self.under_way
        if not training or (scores and scores["steps"] != training["steps"]):  # left over from around a restart
            return False
        self.under_way = None
        if not scores:
            return False
        self.score = scores["mean"]
        self._emit(Evaluated(training, scores))
        return self._progress.claim_best(self._checkpoints.promote_candidate, evaluated=scores["mean"])
