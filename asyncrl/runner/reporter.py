"""Turns what the components say into the run's metrics, log, summary and display."""

import importlib.metadata
import platform
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch

import asyncrl
from asyncrl import machine
from asyncrl.config.settings import LIMITS
from asyncrl.runner.callbacks import Callbacks
from asyncrl.runner.display import Display, status_line
from asyncrl.runner.introduction import introduce
from asyncrl.runner.plan import Plan
from asyncrl.runner.resources import ResourceMeter
from asyncrl.runs.appender import Appender
from asyncrl.runs.files import FORMAT_VERSION, finite_or_none, write_json
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.metrics import MetricsWriter
from asyncrl.runs.scores import ScoresTable
from asyncrl.workers.component import Busy, Evaluated, Fault

_STAGES = ("env", "inference", "learner")
_FPS_WINDOW_SEC = 10.0
_FIRST_RESOURCES_SEC, _RESOURCES_EVERY_SEC = 2.0, 10.0
_BUSY_WINDOW = 5
_LONGEST_SILENCE_SEC, _WARN_EVERY_SEC = 10.0, 600.0
_LIBRARIES = ("torch", "numpy", "gymnasium", "vizdoom", "ale-py")


class Reporter:
    def __init__(self, plan: Plan, folder: RunFolder, display: Display, callbacks: Callbacks) -> None:
        self.callbacks = callbacks
        self.summary: dict[str, Any] = {}
        self._plan, self._folder, self._display = plan, folder, display
        self._log = Appender(folder.log)
        self._warned_at = -_WARN_EVERY_SEC
        self._metrics = MetricsWriter(folder, plan.progress)
        self._scores = ScoresTable(folder.scores, plan.progress.steps)
        self._restarts: int = self._metrics.last_kept.get("restarts", 0)
        self._values: dict[str, Any] = {}
        self._arrivals = deque([(plan.progress.seconds, plan.progress.frames)])
        self._busy: dict[str, deque[Busy]] = {}
        self._stage_seconds: Counter[str] = Counter()
        self._meter = ResourceMeter()
        self._resources: dict[str, float | None] = {"cpu_percent": None, "memory_mib": None}
        self._created_at = self._written_at = self._measured_at = time.monotonic()
        self._updated, self._written_steps = False, -1
        for line in (f"Run folder: {folder.path}", *introduce(plan)):
            self.say(line)

    def say(self, text: str) -> None:
        self.log(text)
        self._display.say(text)

    def log(self, text: str) -> None:
        with self._writing():
            self._log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode(errors="backslashreplace"))

    def begin(self) -> None:
        self._resources = self._meter.read()
        self._written_at = self._measured_at = time.monotonic()
        self.say(f"Training. The workers took {self._written_at - self._created_at:.1f} s to start.")

    def report(self, values: dict[str, Any]) -> None:
        self._values = values
        if values["frames"] > self._arrivals[-1][1]:
            self._arrivals.append((values["seconds"], values["frames"]))
        while len(self._arrivals) > 2 and self._arrivals[1][0] < values["seconds"] - _FPS_WINDOW_SEC:
            self._arrivals.popleft()
        if not self._updated and values["trained_steps"] > self._plan.progress.trained_steps:
            self._updated = True
            self.say("First update done.")
        self.callbacks.call("on_metrics", current := self._current())
        self._display.refresh(current)

    def busy(self, name: str, busy: Busy) -> None:
        self._busy.setdefault(name, deque(maxlen=_BUSY_WINDOW)).append(busy)
        self._stage_seconds.update(busy.seconds)

    def restart(self, name: str, fault: Fault) -> None:
        self._restarts += 1
        text = (
            f"Restarting {name}. {fault.text}" if fault.whole_worker else f"Rebuilding an env. In {name}: {fault.text}"
        )
        self.log(text)
        first, *rest = text.splitlines()
        short = f"{first.partition('Traceback')[0].rstrip()} {rest[-1].strip()} (see train.log)" if rest else text
        self._display.say(short)

    def evaluated(self, result: Evaluated) -> None:
        s = result.scores
        with self._writing():
            self._scores.add(result.training, s)
        self.say(
            f"Evaluation at {result.training['steps']:,} steps: mean {s['mean']:.5g} over {s['episodes']} episodes"
            + (f", {s['capped']} of them cut off at the cap." if s["capped"] else ".")
            + (f" {s['warning']}" if s["warning"] else "")
        )
        self.callbacks.call("on_evaluation", s)

    def tick(self) -> None:
        now = time.monotonic()
        if not self._values:
            return
        unread = self._resources["cpu_percent"] is None
        if now - self._measured_at >= (_FIRST_RESOURCES_SEC if unread else _RESOURCES_EVERY_SEC):
            self._resources, self._measured_at = self._meter.read(), now
        # A little early, so that the gap stays within the interval though ticks come only now and then.
        news = self._values["steps"] != self._written_steps
        interval = self._plan.config.experiment_summaries_interval if news else _LONGEST_SILENCE_SEC
        if now - self._written_at >= 0.97 * interval:
            self._written_at, self._written_steps = now, self._values["steps"]
            self._write_line()

    def finish(self, outcome: str, saved: bool, failure: Exception | None) -> None:
        """`outcome` is the limit that was reached, "stopped" or "failed"."""
        if self._values:
            self._write_line(final=True)
            self._write_summary(outcome)
        self._display.close()
        if failure:
            self.log(str(failure))
        if saved:
            if not self._values["episodes"]:
                best = "" if self._plan.config.eval_every_steps else ", and the best checkpoint is the latest"
                self.say(f"No episode has ended in training, so it has no score{best}.")
            elif unseen := [key for key in self._plan.config.info_keys if self._values[f"info/{key}"] is None]:
                self.say(f"No episode's info had a number at {', '.join(map(repr, unseen))}. Check --info_keys.")
            if "replay_size" in self._values and not self._values["updates"]:
                self.say(f"No update was made: they begin at --replay_start={self._plan.config.replay_start} steps.")
            reason = f"Reached {outcome}" if outcome in LIMITS else outcome.capitalize()
            self.say(f"{reason}. Saved at {self._values['steps']:,} steps.")
        self.say(f"Run folder: {self._folder.path}")
        self._metrics.close()
        self._log.close()

    def _current(self) -> dict[str, Any]:
        (start, first), (end, last) = self._arrivals[0], self._arrivals[-1]
        # Frames come in lumps, so the rate is taken between arrivals, unless they have dried up.
        if self._values["seconds"] - end > _FPS_WINDOW_SEC:
            end = self._values["seconds"]
        fps = (last - first) / (end - start) if end > start else 0.0
        busy = {f"busy_{stage}": self._busy_share(stage) for stage in _STAGES}
        facts = self._plan.task.score_facts(self._values["score_mean"])
        own = {"fps": fps, "restarts": self._restarts}
        return self._values | facts | own | busy | self._resources | self.callbacks.metrics

    def _busy_share(self, stage: str) -> float | None:
        shares = [
            sum(busy.seconds.get(stage, 0.0) for busy in recent) / sum(busy.elapsed for busy in recent)
            for recent in self._busy.values()
            if stage in recent[-1].seconds
        ]
        return fmean(shares) if shares else None

    def _write_line(self, final: bool = False) -> None:
        values = self._current()
        with self._writing():
            self._metrics.write(values, final)
        self.log(status_line(values))
        self._display.record(values)

    def _write_summary(self, outcome: str) -> None:
        values, device = self._current(), self._plan.config.device
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        gpu = torch.cuda.get_device_name(device) if device.startswith("cuda") else None
        self.summary = finite_or_none(values) | {
            "fps": values["frames"] / values["seconds"] if values["seconds"] else 0.0,
            "format_version": FORMAT_VERSION,
            "outcome": outcome,
            "parameters": self._plan.parameters,
            "stage_seconds": dict(self._stage_seconds),
            "versions": {"asyncrl": asyncrl.__version__, "python": platform.python_version(), **versions},
            "hardware": {**machine.describe_hardware(), "gpu": gpu},
        }
        if protocol := self._plan.task.protocol:
            self.summary["protocol"] = protocol.describe()
        with self._writing():
            write_json(self._folder.summary, self.summary)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if (now := time.monotonic() - self._created_at) - self._warned_at >= _WARN_EVERY_SEC:
                self._warned_at = now
                self._display.say(f"Cannot write the log or the metrics in {self._folder.path}: {error.strerror}.")
