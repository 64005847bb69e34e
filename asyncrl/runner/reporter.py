"""Turns what the components say into the run's metrics, log, summary and display."""

import importlib.metadata
import platform
import time
from collections import Counter, deque
from statistics import fmean
from typing import Any

import torch

import asyncrl
from asyncrl import machine
from asyncrl.config.settings import LIMITS
from asyncrl.runner.display import Display, status_line
from asyncrl.runner.introduction import introduce
from asyncrl.runner.plan import Plan
from asyncrl.runner.resources import ResourceMeter
from asyncrl.runs.files import FORMAT_VERSION, finite_or_none, write_json
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.metrics import MetricsWriter
from asyncrl.runs.scores import ScoresTable
from asyncrl.workers.component import Busy, Evaluated

_STAGES = ("env", "inference", "learner")
_FPS_WINDOW_SEC = 10.0
_FIRST_RESOURCES_SEC, _RESOURCES_EVERY_SEC = 2.0, 10.0
_BUSY_WINDOW = 5
_LIBRARIES = ("torch", "numpy", "gymnasium", "vizdoom", "ale-py")


class Reporter:
    def __init__(self, plan: Plan, folder: RunFolder, display: Display) -> None:
        self.summary: dict[str, Any] = {}
        self._plan, self._folder, self._display = plan, folder, display
        self._log = folder.log.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        self._metrics = MetricsWriter(folder, plan.progress.steps, plan.progress.frames)
        self._scores = ScoresTable(folder.scores, plan.progress.steps)
        self._restarts: int = self._metrics.last_kept.get("restarts", 0)
        self._values: dict[str, Any] = {}
        self._arrivals = deque([(plan.progress.seconds, plan.progress.frames)])
        self._busy: dict[str, deque[Busy]] = {}
        self._stage_seconds: Counter[str] = Counter()
        self._meter = ResourceMeter()
        self._resources: dict[str, float | None] = {"cpu_percent": None, "memory_mib": None}
        self._created_at = self._written_at = self._measured_at = time.monotonic()
        self._updated = False
        for line in (f"Run folder: {folder.path}", *introduce(plan)):
            self.say(line)

    def say(self, text: str) -> None:
        self._write_log(text)
        self._display.say(text)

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
        self._display.refresh(self._current())

    def busy(self, name: str, busy: Busy) -> None:
        self._busy.setdefault(name, deque(maxlen=_BUSY_WINDOW)).append(busy)
        self._stage_seconds.update(busy.seconds)

    def restart(self, text: str) -> None:
        self._restarts += 1
        self._write_log(f"Rebuilding an env. In {text}")
        lines = text.splitlines()
        short = text if len(lines) == 1 else f"{lines[0].partition('Traceback')[0]}{lines[-1]} (see train.log)"
        self._display.say(f"Rebuilding an env. In {short}")

    def evaluated(self, result: Evaluated) -> None:
        s = result.scores
        self._scores.add(result.training, s)
        self.say(
            f"Evaluation at {result.training['steps']:,} steps: mean {s['mean']:.5g} over {s['episodes']} episodes"
            + (f", {s['capped']} of them cut off at the cap." if s["capped"] else ".")
            + (f" {s['warning']}" if s["warning"] else "")
        )

    def tick(self) -> None:
        now = time.monotonic()
        if not self._values:
            return
        unread = self._resources["cpu_percent"] is None
        if now - self._measured_at >= (_FIRST_RESOURCES_SEC if unread else _RESOURCES_EVERY_SEC):
            self._resources, self._measured_at = self._meter.read(), now
        # A little early, so that the gap stays within the interval though ticks come only now and then.
        if now - self._written_at >= 0.97 * self._plan.config.experiment_summaries_interval:
            self._written_at = now
            self._write_line()

    def finish(self, outcome: str, saved: bool, failure: Exception | None) -> None:
        """`outcome` is the limit that was reached, "stopped" or "failed"."""
        if self._values:
            self._write_line()
            self._write_summary(outcome)
        self._display.close()
        if failure:
            self._write_log(str(failure))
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
        return {**self._values, **facts, "fps": fps, "restarts": self._restarts, **busy, **self._resources}

    def _busy_share(self, stage: str) -> float | None:
        shares = [
            sum(busy.seconds.get(stage, 0.0) for busy in recent) / sum(busy.elapsed for busy in recent)
            for recent in self._busy.values()
            if stage in recent[-1].seconds
        ]
        return fmean(shares) if shares else None

    def _write_line(self) -> None:
        values = self._current()
        self._metrics.write(values)
        self._write_log(status_line(values))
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
        write_json(self._folder.summary, self.summary)

    def _write_log(self, text: str) -> None:
        self._log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
