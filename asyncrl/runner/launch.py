"""One run, from the user's settings to its summary."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from asyncrl.config.fields import AUTO, defaults, settings_of
from asyncrl.config.plain_values import comparable
from asyncrl.config.resume import LOCATION_SETTINGS
from asyncrl.config.settings import Config, MachineSettings, RunSettings
from asyncrl.core import log
from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import PrivateGlobals
from asyncrl.runner.callbacks import Callback, Callbacks, RunHandle
from asyncrl.runner.jobs import Job
from asyncrl.runner.monitoring.display import Display, PlainDisplay
from asyncrl.runner.monitoring.panel import LiveDisplay
from asyncrl.runner.monitoring.reporter import Reporter
from asyncrl.runner.monitoring.wandb_log import Wandb
from asyncrl.runner.plan import Plan, make_plan
from asyncrl.runner.supervisor import Supervisor
from asyncrl.runner.wiring import wire
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.record import recorded_settings
from asyncrl.runs.task_changes import task_change
from asyncrl.shared_mem.broadcast import Broadcast
from asyncrl.system.ranks import Rank
from asyncrl.system.signals import StopRequest


async def train(
    given: Mapping[str, Any],
    stop: StopRequest,
    callbacks: Sequence[Callback],
    rank: Rank | None = None,
    share_plan: Callable[[Plan, RunFolder], None] = lambda *_: None,
) -> tuple[Path, dict[str, Any]]:
    """Nothing is created, moved or deleted until every check has passed. Then `share_plan` tells the other ranks."""
    folder, existing, resumed = _find_folder(given)
    with ExitStack() as stack:
        if existing:
            existing.read_record()  # so that a folder that is not a run is left exactly as it is
            stack.enter_context(existing.locked())
        with stop.interrupting(), PrivateGlobals().in_use():
            stop.raise_if_signalled()
            plan = make_plan(given, resumed, rank=rank)
        stack.callback(plan.env_spec.close)
        stop.raise_if_signalled()
        c = plan.config
        display = _make_display(f"{c.algo} on {c.env}")

        if existing and (limit := plan.reached()):
            _refuse_changes(given, plan.config, existing, limit)
            display.show(
                f"This run has already finished: it reached {limit}={getattr(c, limit)}. Raise that limit to continue."
            )
            display.show(f"Run folder: {existing.path}")
            steps = sum(policy.progress.steps for policy in plan.policies)
            with suppress(OSError, ValueError, KeyError):  # a kill may have come between the save and the summary
                if (summary := json.loads(existing.summary.read_bytes()))["steps"] == steps:
                    return existing.path, summary
            return existing.path, plan.first.progress.values() | {"steps": steps}

        for name in ("init_from", "teacher") if existing and c.restart_behavior != "resume" else ():
            if (
                existing
                and (source := getattr(c, name))
                and Path(source).resolve().is_relative_to(existing.path.resolve())
            ):
                raise SettingsError(f"--{name} is inside {existing.path}, which would be emptied. Change --experiment.")
        folder = folder or RunFolder.create_new(c.train_dir, f"{c.algo}_{plan.env_spec.name.rpartition(':')[2]}")
        if not existing:
            stack.enter_context(folder.locked())
        elif c.restart_behavior == "restart":
            plan.notes.append(f"Moved the earlier run to {folder.move_aside()}.")
        elif c.restart_behavior == "overwrite":
            folder.clear()
            plan.notes.append("Deleted the earlier run.")
        for policy, policy_plan in enumerate(plan.policies):
            if policy_plan.resume_from:
                folder.of_policy(policy).checkpoints().set_aside_newer(policy_plan.resume_from)
        folder.delete_partial_files()
        share_plan(plan, folder)
        if c.with_wandb:
            callbacks = [*callbacks, Wandb()]
        return folder.path, await execute(plan, folder, display, stop, callbacks=callbacks)


def dry_run(given: Mapping[str, Any]) -> Plan:
    """The plan that `train` would follow. Nothing is written."""
    resumed = _find_folder(given)[2]
    with PrivateGlobals().in_use():
        (plan := make_plan(given, resumed)).env_spec.close()
    return plan


def _make_display(title: str) -> Display:
    console = Console(highlight=False)
    if console.is_jupyter:
        from asyncrl.runner.monitoring.notebook import NotebookDisplay

        return NotebookDisplay(title)
    live = sys.stdout is not None and sys.stdout.isatty() and not console.is_dumb_terminal
    return LiveDisplay(title, console) if live else PlainDisplay()


def _find_folder(given: Mapping[str, Any]) -> tuple[RunFolder | None, RunFolder | None, RunFolder | None]:
    """The folder that the settings name, the same if it is already used, and the same if it is to be resumed."""
    location = defaults(Config) | {name: given[name] for name in LOCATION_SETTINGS if given.get(name, AUTO) is not AUTO}
    folder = RunFolder.named(location["train_dir"], location["experiment"]) if location["experiment"] else None
    existing = folder if folder and folder.is_used() else None
    return folder, existing, existing if location["restart_behavior"] == "resume" else None


def _refuse_changes(given: Mapping[str, Any], config: Config, finished: RunFolder, limit: str) -> None:
    """A finished run trains no further, so new settings for its training would have no effect."""
    saved, now = recorded_settings(finished.read_record()), vars(config)
    unimportant = {*settings_of(RunSettings), *settings_of(MachineSettings)} - {"algo_kwargs", "seed", "num_envs"}
    changed = [
        name
        for name in given
        if name not in unimportant and given[name] is not AUTO and comparable(now[name]) != comparable(saved[name])
    ]
    if setting := task_change(saved, now):
        changed.append(setting)
    if changed:
        flags = " and ".join(f"--{name}" for name in dict.fromkeys(changed))
        raise SettingsError(
            f"{finished.path} has already reached {limit}={now[limit]}, so the new {flags} would never be used. "
            f"Raise --{limit} to continue it, or give another --experiment to start a new run."
        )


async def execute(
    plan: Plan,
    folder: RunFolder,
    display: Display,
    stop: StopRequest,
    make_jobs: Callable[[Plan, RunFolder, Broadcast], list[Job]] = wire,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    jobs = make_jobs(plan, folder, broadcast := Broadcast())
    hooks = Callbacks(callbacks, RunHandle(folder.path, plan.config, plan.first.progress.values(), stop, broadcast))
    reporter = Reporter(plan, folder, display, hooks)
    with closing(reporter), log.routed_to(reporter.write_log):
        reporter.start()
        hooks.call("on_start")
        try:
            await Supervisor(plan, jobs, reporter, stop).run()
        finally:
            hooks.call("on_end", reporter.summary)
    if hooks.failure:
        raise hooks.failure
    return reporter.summary
