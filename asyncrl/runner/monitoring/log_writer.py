"""Writes a run's settings, log, metrics and results to its folder."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from asyncrl.runner.plan import Plan
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.format import write_json
from asyncrl.runs.metrics import MetricsWriter, ScoresWriter
from asyncrl.runs.ratings import Ratings
from asyncrl.system.files import Appender
from asyncrl.workers.component import Evaluated

logger = logging.getLogger(__name__)

_WARN_EVERY_SEC = 600.0


class LogWriter:
    """Writes nothing. Ranks other than 0 use this base class."""

    def __init__(self) -> None:
        self.restarts, self.ratings = 0, Ratings()

    def log(self, text: str) -> None:
        pass

    def metrics(self, lines: list[dict[str, Any]], final: bool) -> None:
        pass

    def save_ratings(self) -> None:
        pass

    def evaluation(self, result: Evaluated) -> None:
        pass

    def summary(self, summary: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass


class FileLogWriter(LogWriter):
    """Writes to the run's folder. Once the files are open, a failed write only logs a warning."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._folder, self._warned_at = folder, -float("inf")
        self._rated, starts = plan.has_opponents, [policy.progress for policy in plan.policies]
        with folder.explain_errors():
            self.ratings = Ratings(folder.ratings if any(start.steps for start in starts) else None)
            write_json(folder.config, plan.record(folder))
            self._log = Appender(folder.log)
            self._metrics = MetricsWriter(folder, starts)
            self._scores = [ScoresWriter(folder.of_policy(i).scores, start.steps) for i, start in enumerate(starts)]
        self.restarts = self._metrics.restarts

    def log(self, text: str) -> None:
        with self._writing():
            self._log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode(errors="backslashreplace"))

    def metrics(self, lines: list[dict[str, Any]], final: bool) -> None:
        with self._writing():
            for values in lines:
                self._metrics.write(values, final)

    def save_ratings(self) -> None:
        if self._rated:
            with self._writing():
                write_json(self._folder.ratings, self.ratings.contents())

    def evaluation(self, result: Evaluated) -> None:
        with self._writing():
            self._scores[result.training["policy"]].add(result.training, result.scores)

    def summary(self, summary: dict[str, Any]) -> None:
        with self._writing():
            write_json(self._folder.summary, summary)

    def close(self) -> None:
        self._metrics.close()
        self._log.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if (now := time.monotonic()) - self._warned_at >= _WARN_EVERY_SEC:
                self._warned_at = now
                logger.warning(f"Cannot write the log or the metrics in {self._folder.path}: {error.strerror}.")
