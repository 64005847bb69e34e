"""How a learner worker synchronises with the other learners of its policy."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncrl.learners.communicator import Communicator
from asyncrl.runs.checkpoints import Checkpoint, read_checkpoint
from asyncrl.runs.progress import Progress
from asyncrl.workers.receiver import Trajectories

if TYPE_CHECKING:
    from asyncrl.workers.learner.worker import LearnerWorker


class Coordinator:
    """The coordinator of a single learner. `hogwild.py` and `ranks.py` have the others.

    A `Communicator` reduces the tensors within an update. A coordinator decides when updates happen and the run ends.
    """

    communicator = Communicator()
    runs_updates = True
    """Whether the updates run in this worker."""

    def load_checkpoint(self, path: Path | None) -> Checkpoint | None:
        return read_checkpoint(path) if path else None

    def attach(self, worker: "LearnerWorker") -> None:
        self.worker = worker

    def may_update(self) -> bool:
        return self.worker.learner.ready()

    def wants_data(self) -> bool:
        return True

    def local_progress(self) -> Progress:
        """Where this worker counts new steps and seconds."""
        return self.worker.progress

    def before_new_steps(self) -> None:
        """Schedules advance before the new steps are counted, so that the last steps still get a rate above 0."""
        self.worker.advance_schedules()

    def on_trajectory(self, trajectory: Trajectories) -> None:
        self.worker.learner.add(trajectory)

    def on_message(self, message: Any) -> None:
        """Something other than a slot has come from a rollout worker."""
        raise TypeError(f"a rollout worker sent {message!r}")

    def update_mode(self) -> str:
        """How the updates really run."""
        return self.worker.learner.capture.mode

    def stop_reason(self) -> str | None:
        """Why training ends now, if it does. At any limit but time, collected steps are trained on first."""
        reached = self.worker.progress.reached()
        return reached if reached == "train_for_seconds" or self.worker.idle else None

    def refresh_weights(self) -> None:
        """Bring the worker's model up to date, if the updates run elsewhere."""

    def snapshot(self, build: Callable[[], Checkpoint]) -> Checkpoint:
        """The result of `build`, in a form that is safe to write."""
        return build()

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """A context around all the worker's work."""
        return contextlib.nullcontext()

    def before_finish(self) -> None:
        pass

    def close(self) -> None:
        pass
