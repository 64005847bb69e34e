"""Turns the components' messages into the run's metrics, log, summary and display."""

import importlib.metadata
import itertools
import logging
import math
import platform
import time
from collections import Counter, deque
from statistics import fmean
from typing import Any

import torch

import asyncrl
from asyncrl.config.settings import LIMITS
from asyncrl.runner.callbacks import Callbacks
from asyncrl.runner.monitoring.aggregator import MetricsAggregator
from asyncrl.runner.monitoring.banner import banner
from asyncrl.runner.monitoring.diagnosis import Diagnosis
from asyncrl.runner.monitoring.display import Display, status_line
from asyncrl.runner.monitoring.log_writer import FileLogWriter, LogWriter
from asyncrl.runner.monitoring.resource_usage import ResourceMeter
from asyncrl.runner.plan import Plan
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.format import FORMAT_VERSION, finite_or_none
from asyncrl.system import machine
from asyncrl.workers.component import Busy, Evaluated, Fault, Games, Report

logger = logging.getLogger(__name__)

_STAGES = ("env", "inference", "learner")
_FIRST_RESOURCES_SEC, _RESOURCES_EVERY_SEC = 2.0, 10.0
_BUSY_WINDOW = 5
_IDLE_WRITE_EVERY_SEC = 10.0
_REFRESH_EVERY_SEC = 0.25
_LIBRARIES = ("torch", "numpy", "gymnasium", "vizdoom", "ale-py")


class Reporter:
    def __init__(self, plan: Plan, folder: RunFolder, display: Display, callbacks: Callbacks) -> None:
        self.callbacks = callbacks
        self.summary: dict[str, Any] = {}
        self._plan, self._folder, self._display = plan, folder, display
        self._writer = FileLogWriter(plan, folder) if plan.writes_files else LogWriter()
        self._restarts = self._writer.restarts
        self._aggregator = MetricsAggregator(plan, self._writer.ratings)
        self._diagnosis = Diagnosis(plan)
        self._busy: dict[str, deque[Busy]] = {}
        self._stage_seconds: Counter[str] = Counter()
        self._evaluation: list[dict[str, float | None]] = [
            {"eval_win_rate": None} if plan.config.eval_opponent else {} for _ in plan.policies
        ]
        self._meter = ResourceMeter()
        self._resources: dict[str, float | None] = {"cpu_percent": None, "memory_mib": None}
        self._created_at = self._written_at = self._measured_at = time.monotonic()
        self._refreshed_at = -math.inf
        self._updated, self._status_steps = False, -1
        self._recorded_steps: dict[int, int] = {}
        """By policy, the steps of its latest record."""

    def start(self) -> None:
        for line in (f"Run folder: {self._folder.path}", *banner(self._plan)):
            logger.info(line)

    def write_log(self, level: int, text: str) -> None:
        """The destination of the run's log messages."""
        self._writer.log(text)
        if level >= logging.INFO:
            self._display.show(text)

    def begin(self) -> None:
        self._resources = self._meter.read()
        self._written_at = self._measured_at = time.monotonic()
        logger.info(f"Training. The workers took {self._written_at - self._created_at:.1f} s to start.")

    def report(self, report: Report) -> None:
        values, policy = report.values, report.values["policy"]
        self._aggregator.add(values)
        if not self._updated and values["trained_steps"] > self._plan.policies[policy].progress.trained_steps:
            self._updated = True
            logger.info("First update done.")
        for text in self._diagnosis.warnings(values):
            logger.warning(text)
        self.callbacks.call("on_metrics", self._with_run_metrics(self._aggregator.of_policy(policy)))
        if report.curve_point:
            self._record([self._with_run_metrics(self._aggregator.of_policy(policy))])
        if (now := time.monotonic()) - self._refreshed_at >= _REFRESH_EVERY_SEC or report.final:
            self._refreshed_at = now
            self._display.refresh(self._with_run_metrics(self._aggregator.overall()))

    def games(self, games: Games) -> None:
        self._aggregator.ratings.add(games.results)

    def busy(self, name: str, busy: Busy) -> None:
        self._busy.setdefault(name, deque(maxlen=_BUSY_WINDOW)).append(busy)
        self._stage_seconds.update(busy.seconds)

    def restart(self, name: str, fault: Fault) -> None:
        self._restarts += 1
        text = (
            f"Restarting {name}. {fault.text}" if fault.whole_worker else f"Rebuilding an env. In {name}: {fault.text}"
        )
        logger.debug(text)
        first, *rest = text.splitlines()
        short = f"{first.partition('Traceback')[0].rstrip()} {rest[-1].strip()} (see train.log)" if rest else text
        self._display.show_fault(short)

    def evaluated(self, result: Evaluated) -> None:
        s = result.scores
        self._writer.evaluation(result)
        if latest := self._evaluation[result.training["policy"]]:
            latest["eval_win_rate"] = s.get("win_rate")
        of_policy = f" of policy {result.training['policy']}" if len(self._plan.policies) > 1 else ""
        logger.info(
            f"Evaluation{of_policy} at {result.training['steps']:,} steps: "
            f"mean {s['mean']:.5g} over {s['episodes']} episodes"
            + (f", {s['win_rate']:.0%} of them won and {s['loss_rate']:.0%} lost" if "win_rate" in s else "")
            + (f", {s['capped']} of them cut off at the cap." if s["capped"] else ".")
            + (f" {s['warning']}" if s["warning"] else "")
        )
        self.callbacks.call("on_evaluation", s | {"policy": result.training["policy"]})

    def tick(self) -> None:
        now = time.monotonic()
        if not self._aggregator:
            return
        unread = self._resources["cpu_percent"] is None
        if now - self._measured_at >= (_FIRST_RESOURCES_SEC if unread else _RESOURCES_EVERY_SEC):
            self._resources, self._measured_at = self._meter.read(), now
        steps = self._aggregator.overall()["steps"]
        advanced = steps != self._status_steps
        interval = self._plan.config.experiment_summaries_interval if advanced else _IDLE_WRITE_EVERY_SEC
        # A little early, so that the gap stays within the interval although ticks are irregular.
        if now - self._written_at >= 0.97 * interval:
            self._written_at, self._status_steps = now, steps
            self._write_lines(skip_recorded=advanced)

    def finish(self, outcome: str, saved: bool, failure: Exception | None) -> None:
        """`outcome` is the limit that was reached, "stopped" or "failed"."""
        if self._aggregator:
            self._write_lines(final=True)
            self._write_summary(outcome)
        self._display.close()
        if failure:
            logger.debug(str(failure))
        if saved:
            c, values = self._plan.config, self._aggregator.overall()
            if not values["episodes"]:
                best = "" if c.eval_every_steps else ", and the best checkpoint is the latest"
                if "no_episode_ends" in self._diagnosis.found:
                    logger.info(f"The run has no score{best}.")
                else:
                    advice = self._diagnosis.no_score_advice(values)
                    logger.info(f"No episode has ended in training, so it has no score{best}.{advice}")
            elif unseen := [key for key in c.info_keys if values[f"info/{key}"] is None]:
                logger.info(f"No episode's info had a number at {', '.join(map(repr, unseen))}. Check --info_keys.")
            if "replay_size" in values and not values["updates"] and "few_updates" not in self._diagnosis.found:
                logger.info(f"No update was made: updates begin at --replay_start={c.replay_start} steps.")
            if c.num_policies > 1 and not c.policy_mapping:
                logger.info(f"Policy {values['policy']} scores best. It is loaded unless --policy names another.")
            reason = f"Reached {outcome}" if outcome in LIMITS else outcome.capitalize()
            in_all = " in all" if c.num_policies > 1 else ""
            logger.info(f"{reason}. Saved at {values['steps']:,} steps{in_all}.")
        logger.info(f"Run folder: {self._folder.path}")

    def close(self) -> None:
        self._writer.close()

    def _with_run_metrics(self, values: dict[str, Any]) -> dict[str, Any]:
        """A learner's `values`, plus the metrics that the main process measures."""
        busy = {f"busy_{stage}": self._busy_fraction(stage) for stage in _STAGES}
        values = values | self._evaluation[values["policy"]]
        return values | {"restarts": self._restarts} | busy | self._resources | self.callbacks.metrics[values["policy"]]

    def _busy_fraction(self, stage: str) -> float | None:
        fractions = [
            sum(busy.seconds.get(stage, 0.0) for busy in recent) / sum(busy.elapsed for busy in recent)
            for recent in self._busy.values()
            if stage in recent[-1].seconds
        ]
        return fmean(fractions) if fractions else None

    def _record(self, lines: list[dict[str, Any]], final: bool = False) -> None:
        self._recorded_steps |= {values["policy"]: values["steps"] for values in lines}
        self._writer.metrics(lines, final)

    def _write_lines(self, final: bool = False, skip_recorded: bool = False) -> None:
        lines = [self._with_run_metrics(values) for values in self._aggregator.per_policy()]
        unrecorded = [values for values in lines if values["steps"] != self._recorded_steps.get(values["policy"])]
        self._record(unrecorded if skip_recorded else lines, final)
        self._writer.save_ratings()
        for values in lines:
            prefix = f"policy {values['policy']}  " if len(self._plan.policies) > 1 else ""
            text = prefix + status_line(values)
            logger.debug(text)
            self._display.show_status(text)

    def _write_summary(self, outcome: str) -> None:
        values, device = self._with_run_metrics(self._aggregator.overall()), self._plan.config.device
        for entry in (values, *values.get("policies", ())):
            entry["fps"] = entry["frames"] / entry["seconds"] if entry["seconds"] else 0.0
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        gpu = torch.cuda.get_device_name(device) if device.startswith("cuda") else None
        by_rank = itertools.zip_longest(*self._aggregator.steps_by_rank.values(), fillvalue=0)
        self.summary = finite_or_none(values) | {
            "format_version": FORMAT_VERSION,
            "outcome": outcome,
            "update_mode": self._aggregator.update_mode,
            "parameters": self._plan.policies[values["policy"]].parameters,
            "steps_by_rank": [sum(steps) for steps in by_rank],
            "stage_seconds": dict(self._stage_seconds),
            "versions": {"asyncrl": asyncrl.__version__, "python": platform.python_version(), **versions},
            "hardware": {**machine.describe_hardware(), "gpu": gpu},
        }
        if protocol := self._plan.env_spec.protocol:
            self.summary["protocol"] = protocol.describe()
        self._writer.summary(self.summary)
