"""When the learner saves, and what it does when it cannot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints, read_checkpoint
from asyncrl.runs.progress import Progress
from asyncrl.runs.record import recorded_settings
from asyncrl.runs.task_changes import scoring_change
from asyncrl.workers.component import Emit, Notice

_BEST_EVERY_SEC = 10.0


class Checkpointer:
    """With `keeps_best`, the best checkpoint follows the training score."""

    def __init__(
        self,
        settings: Config,
        checkpoints: Checkpoints,
        progress: Progress,
        contents: Callable[[], Checkpoint],
        keeps_best: bool,
        emit: Emit,
    ) -> None:
        self._settings, self._checkpoints, self._progress = settings, checkpoints, progress
        self._contents, self._keeps_best, self._emit = contents, keeps_best, emit
        self._saved_at = self._best_checked_at = progress.seconds
        self._milestones = self._periods(settings.save_milestones_every_steps)
        self._pool_every = settings.pool_every_steps if settings.self_play == "pool" else None
        self._past_versions = self._periods(self._pool_every)
        self._failing = False
        self._best_is_outdated_by = self._read_best()

    def begin(self) -> None:
        """Call it once every worker has read the checkpoint that it resumes from, which may be the best."""
        if (setting := self._best_is_outdated_by) and self.save():
            self._best_is_outdated_by = None
            with self.surviving():
                kept = self._checkpoints.retire_best(self._progress.steps)
                self._emit(
                    Notice(f"With another {setting}, scores do not compare. The best so far is now {kept.name}.")
                )

    def save_if_due(self) -> None:
        p, period = self._progress, self._settings.save_every_sec
        if p.seconds - self._best_checked_at >= min(_BEST_EVERY_SEC, period):
            self._save_if_best()
        if p.seconds - self._saved_at >= period:
            self.save()
        if (passed := self._periods(self._settings.save_milestones_every_steps)) > self._milestones:
            self._milestones = passed
            with self.surviving():
                self._checkpoints.save_milestone(self._contents(), p.steps)
        if (passed := self._periods(self._pool_every)) > self._past_versions:
            self._past_versions = passed
            with self.surviving():
                self._checkpoints.save_past_version(self._contents(), p.steps, self._settings.pool_size)

    def save(self) -> bool:
        self._saved_at = self._progress.seconds
        with self.surviving():
            self._checkpoints.save_latest(self._contents(), self._progress.steps)
            if self._failing:
                self._failing = False
                self._emit(Notice(f"Saving works again. Saved at {self._progress.steps:,} steps."))
        return not self._failing

    def save_final(self) -> None:
        self._save_if_best()
        try:
            self._checkpoints.save_latest(self._contents(), self._progress.steps)
        except OSError as error:
            raise RunError(f"{self._describe(error)} Free some disk space, and resume from it.") from None

    @contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._failing:
                self._emit(Notice(f"{self._describe(error)} Training goes on. Free some disk space."))
            self._failing = True

    def _read_best(self) -> str | None:
        """The score to beat is that of the file itself. The result is the setting, if any, that has outdated it."""
        try:
            best = read_checkpoint(self._checkpoints.best)
        except SettingsError:
            self._progress.forget_best()
            return None
        if setting := scoring_change(recorded_settings(best["config"]), vars(self._settings)):
            self._progress.forget_best()
        else:
            self._progress.keep_best_of(best["progress"])
        return setting

    def _save_if_best(self) -> None:
        self._best_checked_at = self._progress.seconds
        if self._keeps_best and not self._best_is_outdated_by:
            with self.surviving():
                self._progress.claim_best(lambda: self._checkpoints.save_best(self._contents()))

    def _periods(self, every: int | None) -> int:
        return self._progress.steps // every if every else 0

    def _describe(self, error: OSError) -> str:
        kept = self._checkpoints.newest_first()
        last = f"The last good one, {kept[0].name}, stays." if kept else "There is none yet."
        return f"Cannot save a checkpoint in {self._checkpoints.folder}: {error.strerror}. {last}"
