"""Runs a sweep: reads its file, checks its trials and executes them."""

import contextlib
import logging
import shlex
from pathlib import Path
from typing import Any

import torch

from asyncrl.config.command_settings import SweepSettings
from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.settings import Config
from asyncrl.core import log
from asyncrl.core.errors import SettingsError, require_extra
from asyncrl.experiments.sweeps.grid import read_sweep
from asyncrl.experiments.sweeps.local_executor import LocalExecutor, TrialExecutor
from asyncrl.experiments.sweeps.planning import SweepResources, check_trials
from asyncrl.experiments.sweeps.ray_executor import RayExecutor
from asyncrl.experiments.sweeps.schedule import Grid, Schedule, run_schedule
from asyncrl.experiments.sweeps.search import Search
from asyncrl.runner.monitoring.display import PlainDisplay
from asyncrl.runs.folder import RunFolder
from asyncrl.system import machine
from asyncrl.system.signals import StopRequest

logger = logging.getLogger(__name__)

_MAX_QUEUED_ON_RAY, _CORES_ON_RAY = 256, 2


@log.routed_to(lambda level, text: PlainDisplay().show(text))
def run_sweep(path: Path, flags: dict[str, Any], options: SweepSettings) -> None:
    """Raises RunError at the end if any trial of a grid failed, or every trial of a search."""
    sweep, on_ray = read_sweep(path, flags, options.trials), options.executor == "ray"
    if on_ray:
        require_extra("ray", "ray", "--executor=ray")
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
    count = sweep.search.max_parallel(options.parallel) if sweep.search else len(sweep.trials)
    max_parallel = max(min(requested, count), 1)
    cores_per_trial = options.cores_per_trial or (_CORES_ON_RAY if on_ray else max(cores // max_parallel, 1))
    resources = SweepResources(folder.path, cores_per_trial, machine.available_memory() // max_parallel, remote=on_ray)
    schedule: Schedule
    if sweep.search:
        schedule = Search(sweep.search, folder.path, resources, options)
    else:
        schedule = Grid(check_trials(sweep.trials, folder.path, resources), folder.path)
    logger.info(schedule.overview())
    if options.dry_run:
        for line in schedule.listing():
            logger.info(line)
        return
    stop = StopRequest()
    if schedule.runs_left:
        fit_in_memory = options.parallel or max(machine.available_memory() // schedule.nbytes, 1)
        with folder.locked(), contextlib.ExitStack() as stack:
            with folder.explain_errors():
                resources.save()
            executor: TrialExecutor = LocalExecutor(min(max_parallel, schedule.runs_left, fit_in_memory), gpus)
            if on_ray:  # a search queues no trial ahead, since each should learn from those before it
                limit = options.parallel or (count if sweep.search else _MAX_QUEUED_ON_RAY)
                executor = RayExecutor(limit, cores_per_trial, may_queue=bool(options.parallel or not sweep.search))
            stack.callback(executor.close)
            with stop.listening():
                run_schedule(schedule, executor, stop)
    if stop.signal:
        logger.info("Stopped, and saved. The same command resumes.")
        stop.raise_if_signalled()
    logger.info(
        f"For the curves and scores: {shlex.join(['asyncrl', 'report', str(folder.path), '--out', 'report.html'])}"
    )
    schedule.conclude()
