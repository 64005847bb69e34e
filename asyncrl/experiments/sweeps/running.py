"""Runs a sweep: reads its file, checks its trials and executes them."""

import contextlib
import json
import logging
import shlex
import signal
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from asyncrl.config.command_settings import SweepSettings
from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.settings import LIMITS, Config
from asyncrl.core import log
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.experiments.sweeps.grid import read_sweep
from asyncrl.experiments.sweeps.local_executor import LocalExecutor, RunningTrial, TrialExecutor, TrialExit
from asyncrl.experiments.sweeps.planning import CheckedTrial, SweepResources, check_trials
from asyncrl.experiments.sweeps.ray_executor import RayExecutor, check_ray
from asyncrl.runner.monitoring.display import PlainDisplay, duration, number
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.metrics import read_metrics
from asyncrl.system import machine
from asyncrl.system.signals import SAVE_SIGNAL, StopRequest

logger = logging.getLogger(__name__)

_POLL_SEC, _STATUS_EVERY_SEC = 0.1, 60.0
_MAX_QUEUED_ON_RAY, _CORES_ON_RAY = 256, 2


@log.routed_to(lambda level, text: PlainDisplay().show(text))
def run_sweep(path: Path, flags: dict[str, Any], options: SweepSettings) -> None:
    """Raises RunError at the end if any trial failed."""
    sweep, on_ray = read_sweep(path, flags), options.executor == "ray"
    if on_ray:
        check_ray()
    for note in sweep.notes:
        logger.info(note)
    location = {"train_dir": defaults(Config)["train_dir"], "experiment": path.stem}
    folder = RunFolder.named(
        **location | {name: value for name, value in sweep.location.items() if value not in (AUTO, None)}
    )
    if folder.config.exists():
        raise SettingsError(
            f"{folder.path} is a run, and a sweep needs a folder of its own. Give another --experiment."
        )
    cores, gpus = machine.usable_cores(), torch.cuda.device_count()
    requested = options.parallel or (
        gpus if gpus and not options.cores_per_trial else cores // (options.cores_per_trial or 1)
    )
    max_parallel = max(min(requested, len(sweep.trials)), 1)
    cores_per_trial = options.cores_per_trial or (_CORES_ON_RAY if on_ray else max(cores // max_parallel, 1))
    resources = SweepResources(folder.path, cores_per_trial, machine.available_memory() // max_parallel, remote=on_ray)
    trials = check_trials(sweep.trials, folder.path, resources)
    unfinished = [trial for trial in trials if not trial.finished]
    noun = "trials" if len(trials) > 1 else "trial"
    logger.info(f"{len(trials)} {noun} in {folder.path}, {len(trials) - len(unfinished)} of them finished.")
    if options.dry_run:
        for line in _listing(trials):
            logger.info(line)
        return
    failed, stop = [], StopRequest()
    if unfinished:
        fit_in_memory = options.parallel or max(
            machine.available_memory() // max(trial.plan.nbytes for trial in unfinished), 1
        )
        with folder.locked(), contextlib.ExitStack() as stack:
            with folder.explain_errors():
                resources.save()
            executor: TrialExecutor = LocalExecutor(min(max_parallel, len(unfinished), fit_in_memory), gpus)
            if on_ray:
                executor = RayExecutor(options.parallel or _MAX_QUEUED_ON_RAY, cores_per_trial)
            stack.callback(executor.close)
            with stop.listening():
                failed = _run_all(unfinished, executor, stop)
    if stop.signal:
        logger.info("Stopped, and saved. The same command resumes.")
        stop.raise_if_signalled()
    logger.info(
        f"For the curves and scores: {shlex.join(['asyncrl', 'report', str(folder.path), '--out', 'report.html'])}"
    )
    if failed:
        raise RunError(
            f"{len(failed)} of {len(trials)} trials failed: {'; '.join(failed)}. The same command resumes them."
        )


def _listing(trials: list[CheckedTrial]) -> Iterator[str]:
    for trial in trials:
        c = trial.plan.config
        names = "algo", "env", "num_envs", "rollout", "batch_size", *(x for x in LIMITS if getattr(c, x) is not None)
        state = "finished" if trial.finished else "started" if trial.folder.is_used() else "new"
        yield f"{trial.name}  ({state})  " + " ".join(f"{name}={getattr(c, name)}" for name in names)


def _run_all(trials: list[CheckedTrial], executor: TrialExecutor, stop: StopRequest) -> list[str]:
    """Run the trials, and return the names of those that failed."""
    waiting, failed, last_status_at = deque(trials), [], time.monotonic()
    running: dict[int, tuple[CheckedTrial, RunningTrial]] = {}
    forwarded: set[int] = set()
    while running or (waiting and not stop.signal):
        for index in range(executor.max_parallel):
            if waiting and index not in running and not stop.signal:
                trial = waiting.popleft()
                running[index] = trial, executor.start(trial, index)
                logger.info(f"Started {trial.name}.")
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
                    if result.status:
                        failed.append(trial.name)
                    logger.info(
                        f"[{len(trials) - len(waiting) - len(running)}/{len(trials)}] {_describe(trial, result)}"
                    )
        if time.monotonic() - last_status_at >= _STATUS_EVERY_SEC:
            last_status_at = time.monotonic()
            for trial, _ in running.values():
                for last in read_metrics(trial.folder.metrics, about=1)[-1:]:
                    logger.info(f"  {trial.name}: {last['progress'] or 0:.0%}, {_format_progress(last)}")
    return failed


def _describe(trial: CheckedTrial, result: TrialExit) -> str:
    if result.status:
        return f"{trial.name} failed, with status {result.status}. {result.stderr_tail}".rstrip()
    with contextlib.suppress(OSError, ValueError, KeyError):
        return f"Finished {trial.name}: {_format_progress(json.loads(trial.folder.summary.read_bytes()))}"
    return f"Finished {trial.name}."


def _format_progress(values: dict[str, Any]) -> str:
    return f"score {number(values['score_mean'])} after {values['frames']:,} frames and {duration(values['seconds'])}."
