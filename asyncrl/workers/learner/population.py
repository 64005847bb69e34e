"""The hook of a learner whose policy is one of several."""

import time

from asyncrl.workers.learner.hook import Hook
from asyncrl.workers.learner.worker import LearnerWorker
from asyncrl.workers.receiver import TrajectoryReceiver


class PopulationHook(Hook):
    """At its limit the learner reports that it is done, and waits for the main process to end the run.

    If the policy `shares_games`, the learner keeps returning its slots, so that the other policies can play on.
    """

    def __init__(self, worker: LearnerWorker, shares_games: bool) -> None:
        self._worker, self._shares_games, self._reported = worker, shares_games, False

    @property
    def pending(self) -> bool:
        return True

    def on_start(self) -> None:
        if self._shares_games and not self._worker.spec.checkpoints.newest_first():  # the others' evaluations need it
            self._worker.checkpointer.save()

    def after_step(self, timeout: float) -> None:
        worker = self._worker
        if not worker.training_done:
            return
        if not self._reported and not any(hook.pending for hook in worker.hooks if hook is not self):
            self._reported = True
            worker.checkpointer.save()
            worker.report(reached=worker.progress.reached())
        if self._shares_games:
            assert isinstance(worker.receiver, TrajectoryReceiver)
            worker.receiver.discard(timeout)
        elif self._reported:
            time.sleep(timeout)
