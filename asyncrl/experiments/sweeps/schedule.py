"""The loop that runs a sweep's trials, and the schedule of a grid."""

import contextlib
import json
import logging
import signal
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from asyncrl.config.settings import LIMITS
from asyncrl.core.errors import RunError
from asyncrl.experiments.sweeps.local_executor import RunningTrial, TrialExecutor, TrialExit
from asyncrl.experiments.sweeps.planning import CheckedTrial
from asyncrl.runner.monitoring.display import duration, number
from asyncrl.runs.metrics import read_metrics
from asyncrl.system.signals import SAVE_SIGNAL, StopRequest

logger = logging.getLogger(__name__)

_POLL_SEC, _STATUS_EVERY_SEC = 0.1, 60.0


class Schedule(Protocol):
    """Decides which runs a sweep makes, and how far each goes."""

    runs_left: int
    """At the start."""
    nbytes: int
    """The memory that the largest run needs."""

    def overview(self) -> str: ...

    def listing(self) -> Iterator[str]:
        """What `--dry_run` prints."""

    def next_run(self) -> CheckedTrial | None: ...

    def should_stop(self, run: CheckedTrial) -> bool: ...

    def ended(self, run: CheckedTrial, result: TrialExit) -> None: ...

    def conclude(self) -> None:
        """Report the outcome, or raise RunError."""


class Grid:
    """Runs every trial to its end."""

    def __init__(self, trials: list[CheckedTrial], folder: Path) -> None:
        self._trials, self._folder = trials, folder
        self._waiting = deque(trial for trial in trials if not trial.finished)
        self._ended, self._failed = 0, list[str]()
        self.runs_left = len(self._waiting)
        self.nbytes = max(trial.plan.nbytes for trial in self._waiting or trials)

    def overview(self) -> str:
        count = len(self._trials)
        noun = "trials" if count > 1 else "trial"
        return f"{count} {noun} in {self._folder}, {count - self.runs_left} of them finished."

    def listing(self) -> Iterator[str]:
        for trial in self._trials:
            c = trial.plan.config
            limits = (name for name in LIMITS if getattr(c, name) is not None)
            names = "algo", "env", "num_envs", "rollout", "batch_size", *limits
            state = "finished" if trial.finished else "started" if trial.folder.is_used() else "new"
            yield f"{trial.name}  ({state})  " + " ".join(f"{name}={getattr(c, name)}" for name in names)

    def next_run(self) -> CheckedTrial | None:
        return self._waiting.popleft() if self._waiting else None

    def should_stop(self, run: CheckedTrial) -> bool:
        return False

    def ended(self, run: CheckedTrial, result: TrialExit) -> None:
        self._ended += 1
        if result.status:
            self._failed.append(run.name)
        logger.info(f"[{self._ended}/{self.runs_left}] {_describe(run, result)}")

    def conclude(self) -> None:
        if self._failed:
            raise RunError(
                f"{len(self._failed)} of {len(self._trials)} trials failed: {'; '.join(self._failed)}. "
                "The same command resumes them."
            )


def run_schedule(schedule: Schedule, executor: TrialExecutor, stop: StopRequest) -> None:
    running: dict[int, tuple[CheckedTrial, RunningTrial]] = {}
    forwarded, stopped_early, last_status_at = set[int](), set[str](), time.monotonic()
    while True:
        for index in range(executor.max_parallel):
            if index not in running and not stop.signal and (trial := schedule.next_run()):
                running[index] = trial, executor.start(trial, index)
                logger.info(f"Started {trial.name}.")
        if not running:
            return
        time.sleep(_POLL_SEC)
        wanted = {signal.SIGTERM: stop.signal, signal.SIGKILL: stop.forced, SAVE_SIGNAL: stop.save}
        for sent in (sent for sent, asked in wanted.items() if asked and sent not in forwarded):
            for _, command in running.values():
                command.send_signal(sent)
            forwarded, stop.save = (forwarded | {sent}) - {SAVE_SIGNAL}, False
        for index, (trial, command) in list(running.items()):
            if result := command.poll():
                del running[index]
                if not stop.signal:
                    schedule.ended(trial, result)
            elif trial.name not in stopped_early and schedule.should_stop(trial):
                stopped_early.add(trial.name)
                command.send_signal(signal.SIGTERM)
        if time.monotonic() - last_status_at >= _STATUS_EVERY_SEC:
            last_status_at = time.monotonic()
            for trial, _ in running.values():
                for last in read_metrics(trial.folder.metrics, about=1)[-1:]:
                    logger.info(f"  {trial.name}: {last['progress'] or 0:.0%}, {_format_progress(last)}")


def describe_failure(trial: CheckedTrial, result: TrialExit) -> str:
    return f"{trial.name} failed, with status {result.status}. {result.stderr_tail}".rstrip()


def _describe(trial: CheckedTrial, result: TrialExit) -> str:
    if result.status:
        return describe_failure(trial, result)
    with contextlib.suppress(OSError, ValueError, KeyError):
        return f"Finished {trial.name}: {_format_progress(json.loads(trial.folder.summary.read_bytes()))}"
    return f"Finished {trial.name}."


def _format_progress(values: dict[str, Any]) -> str:
    return f"score {number(values['score_mean'])} after {values['frames']:,} frames and {duration(values['seconds'])}."
