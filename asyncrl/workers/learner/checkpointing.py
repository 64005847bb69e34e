"""When the learner saves, and what it does when it cannot."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from asyncrl.core.errors import RunError, SettingsError
from asyncrl.runs.checkpoints import read_checkpoint
from asyncrl.runs.record import recorded_settings
from asyncrl.runs.task_changes import scoring_change
from asyncrl.workers.learner.hook import Hook

if TYPE_CHECKING:
    from asyncrl.workers.learner.worker import LearnerWorker

logger = logging.getLogger(__name__)

_BEST_EVERY_SEC = 10.0


class CheckpointHook(Hook):
    """Saves checkpoints and the replay. With `tracks_best`, the best checkpoint follows the training score."""

    def __init__(self, worker: "LearnerWorker", tracks_best: bool) -> None:
        c, spec = worker.config, worker.spec
        self._config, self._checkpoints, self._progress = c, spec.checkpoints, worker.progress
        self._checkpoint, self._source, self._tracks_best = worker.checkpoint, worker.learner.source, tracks_best
        self._replay_period = self._source.open(spec.replay_folder, bool(spec.resume_from), worker.learner.updates)
        self._saved_at = self._replay_saved_at = self._best_checked_at = worker.progress.seconds
        self._milestones = self._periods(c.save_milestones_every_steps)
        self._pool_every = c.pool_every_steps if c.self_play == "pool" else None
        self._past_versions = self._periods(self._pool_every)
        self._failing = False
        self._best_outdated_by = self._read_best()

    def before_training(self) -> None:
        """Retire an outdated best.pt. This waits until now, since a worker may have been resuming from that file."""
        if (setting := self._best_outdated_by) and self.save():
            self._best_outdated_by = None
            with self.tolerating_disk_errors():
                kept = self._checkpoints.retire_best(self._progress.steps)
                logger.info(f"A different {setting} makes scores incomparable. The old best is now {kept.name}.")

    def after_training(self) -> None:
        c, progress = self._config, self._progress
        if self._replay_period and progress.seconds - self._replay_saved_at >= self._replay_period:
            self._save_with_replay()
        if progress.seconds - self._best_checked_at >= min(_BEST_EVERY_SEC, c.save_every_sec):
            self._save_if_best()
        if progress.seconds - self._saved_at >= c.save_every_sec:
            self.save()
        if (passed := self._periods(c.save_milestones_every_steps)) > self._milestones:
            self._milestones = passed
            with self.tolerating_disk_errors():
                self._checkpoints.save_milestone(self._checkpoint(), progress.steps)
        if (passed := self._periods(self._pool_every)) > self._past_versions:
            self._past_versions = passed
            with self.tolerating_disk_errors():
                self._checkpoints.save_past_version(self._checkpoint(), progress.steps, c.pool_size)

    def save(self) -> bool:
        """Write the latest checkpoint, and return whether that worked."""
        self._saved_at = self._progress.seconds
        with self.tolerating_disk_errors():
            self._checkpoints.save_latest(self._checkpoint(), self._progress.steps)
            if self._failing:
                self._failing = False
                logger.info(f"Saving works again. Saved at {self._progress.steps:,} steps.")
        return not self._failing

    def save_on_request(self) -> None:
        if self._save_with_replay():
            logger.info(f"Saved at {self._progress.steps:,} steps.")

    def save_final(self) -> None:
        self._save_if_best()
        try:
            self._checkpoints.save_latest(self._checkpoint(), self._progress.steps)
        except OSError as error:
            raise RunError(f"{self._describe(error)} Free some disk space, and resume from it.") from None
        if self._replay_period:
            self._source.save(wait=True)

    @contextmanager
    def tolerating_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._failing:
                logger.warning(f"{self._describe(error)} Training goes on. Free some disk space.")
            self._failing = True

    def _save_with_replay(self) -> bool:
        self._replay_saved_at = self._progress.seconds
        if (saved := self.save()) and self._replay_period:
            self._source.save(wait=False)
        return saved

    def _read_best(self) -> str | None:
        """Take the score to beat from best.pt itself. Returns the changed setting, if any, that outdates it."""
        try:
            best = read_checkpoint(self._checkpoints.best)
        except SettingsError:
            self._progress.forget_best()
            return None
        if setting := scoring_change(recorded_settings(best["config"]), vars(self._config)):
            self._progress.forget_best()
        else:
            self._progress.merge_best(best["progress"])
        return setting

    def _save_if_best(self) -> None:
        self._best_checked_at = self._progress.seconds
        if self._tracks_best and not self._best_outdated_by:
            with self.tolerating_disk_errors():
                self._progress.claim_best(lambda: self._checkpoints.save_best(self._checkpoint()))

    def _periods(self, every: int | None) -> int:
        return self._progress.steps // every if every else 0

    def _describe(self, error: OSError) -> str:
        kept = self._checkpoints.newest_first()
        last = f"The last good one, {kept[0].name}, stays." if kept else "There is none yet."
        return f"Cannot save a checkpoint in {self._checkpoints.folder}: {error.strerror}. {last}"
