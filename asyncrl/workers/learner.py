"""The learner worker: takes full slots, trains, publishes weights, saves, and decides when the run is done."""

import selectors
import time
from collections import deque
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from asyncrl.learners.base import Algorithm
from asyncrl.learners.metrics import UpdateLog
from asyncrl.learners.schedule import learning_rate
from asyncrl.learners.team import Team
from asyncrl.runs.checkpoints import Checkpoints, Contents, read_checkpoint
from asyncrl.runs.progress import Progress
from asyncrl.seeds import derive_seed
from asyncrl.shared_mem.slots import Slots, Ticket
from asyncrl.shared_mem.weights import Weights
from asyncrl.workers.component import Component, Emit, Report, Stopwatch
from asyncrl.workers.snapshot import Snapshot

_REPORT_EVERY_SEC = 0.5
_BEST_EVERY_SEC = 10.0


class LearnerWorker(Component):
    """`samplers` has a connection to each rollout worker. `record` is the run's config.json."""

    def __init__(
        self,
        algorithm: Algorithm[Any],
        frame_skip: int,
        record: dict[str, Any],
        checkpoints: Checkpoints,
        resume_from: Path | None,
        slots: Slots,
        weights: Weights,
        samplers: list[Connection],
        emit: Emit,
    ) -> None:
        config = self._config = algorithm.config
        self._header = {"config": record, "spaces": algorithm.spaces.describe()}
        self._checkpoints, self._slots, self._samplers, self._emit = checkpoints, slots, samplers, emit
        self._progress = Progress(config, frame_skip)
        saved = read_checkpoint(resume_from) if resume_from else None
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(derive_seed(config.seed, "weights"))
            self._model = algorithm.empty_model() if saved else algorithm.build_model()
        if saved:
            self._model.load_state_dict(saved["model"])
        self._learner = algorithm.build_learner(self._model.place(config.device, config.precision, True), Team())
        if saved:
            self._learner.load_state_dict(saved["learner"])
            self._progress.load_state_dict(saved["progress"])
        self._snapshot = Snapshot(self._model, weights)
        self._snapshot.publish(self._learner.updates)

        self._selector = selectors.DefaultSelector()
        for index, sampler in enumerate(samplers):
            self._selector.register(sampler, selectors.EVENT_READ, index)
        self._waiting: deque[tuple[Connection, Ticket]] = deque()
        self._stopwatch, self._log = Stopwatch(emit), UpdateLog()
        self._metrics: dict[str, float] = {}
        self._last_tick: float | None = None
        self._reported_at = self._saved_at = self._best_checked_at = self._progress.seconds

    def step(self, timeout: float) -> None:
        self._tick()
        progress, updating = self._progress, self._learner.ready()
        if updating:
            self._update()
        else:
            self._take_slot(timeout)
        self._tick()

        first_update = updating and not self._metrics
        if first_update or progress.seconds - self._reported_at >= _REPORT_EVERY_SEC:
            self._emit(Report(self._values()))
        if progress.seconds - self._best_checked_at >= min(_BEST_EVERY_SEC, self._config.save_every_sec):
            self._save_if_best()
        if progress.seconds - self._saved_at >= self._config.save_every_sec:
            self._save()
        # At a limit on data, what was collected is still trained on.
        reached = progress.reached()
        self.finished = reached is not None and not (reached in progress.DATA_LIMITS and self._learner.ready())

    def finish(self) -> None:
        self._save_if_best()
        self._save()
        self._stopwatch.flush()
        self._emit(Report(self._values(), final=True, reached=self._progress.reached()))

    def close(self) -> None:
        self._selector.close()

    def _tick(self) -> None:
        now = time.monotonic()
        self._progress.seconds += now - (self._last_tick or now)
        self._last_tick = now

    def _take_slot(self, timeout: float) -> None:
        for index in sorted(key.data for key, _ in self._selector.select(0 if self._waiting else timeout)):
            ticket = self._samplers[index].recv()
            if self._slots.accept(ticket):
                self._waiting.append((self._samplers[index], ticket))
        if self._waiting:
            started = time.perf_counter()
            sampler, ticket = self._waiting.popleft()
            trajectory = self._slots.trajectory(ticket.slot)
            self._progress.add(trajectory)
            self._learner.add(trajectory)
            self._slots.release(ticket)
            sampler.send(ticket.slot)
            self._stopwatch.add("learner", started)

    def _update(self) -> None:
        started = time.perf_counter()
        self._log.add(self._learner.update(self._learning_rate()))
        self._snapshot.publish(self._learner.updates)
        self._stopwatch.add("learner", started)

    def _learning_rate(self) -> float:
        return learning_rate(self._config, self._progress.steps, self._progress.fraction_done() or 0.0)

    def _read_updates(self) -> None:
        metrics, trained, skipped = self._log.read()
        self._metrics |= metrics
        self._progress.trained_steps += trained
        self._progress.skipped_updates += skipped

    def _values(self) -> dict[str, Any]:
        self._read_updates()
        self._reported_at = self._progress.seconds
        rate = {"learning_rate": self._learning_rate(), "policy_lag_mean": None}
        return {"policy": 0, **self._progress.values(), **self._learner.counters(), **rate, **self._metrics}

    def _contents(self) -> Contents:
        self._read_updates()
        state = {"learner": self._learner.state_dict(), "progress": self._progress.state_dict()}
        return {**self._header, "model": self._model.state_dict(), **state}

    def _save(self) -> None:
        self._checkpoints.save_latest(self._contents(), self._progress.steps)
        self._saved_at = self._progress.seconds

    def _save_if_best(self) -> None:
        if self._progress.claim_best():
            self._checkpoints.save_best(self._contents())
        self._best_checked_at = self._progress.seconds
