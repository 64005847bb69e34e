"""`asyncrl.run` and `asyncrl.run_async`."""

import asyncio
import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from asyncrl.config.fields import coerce, settings_of
from asyncrl.config.files import merge_settings, read_settings_file
from asyncrl.config.given import Given
from asyncrl.config.settings import Config, chosen
from asyncrl.core.errors import SettingsError
from asyncrl.core.plugins import load_plugin
from asyncrl.runner.callbacks import Callback, check_callbacks
from asyncrl.runner.executors.fork_server import early_server
from asyncrl.runner.executors.forking import importing_torch, without_collections
from asyncrl.runner.executors.worker_main import NO_MAIN_GUARD
from asyncrl.system.descriptors import fill_standard_streams
from asyncrl.system.ranks import Rank
from asyncrl.system.signals import StopRequest

ConfigSource = Config | str | PathLike[str] | None


@dataclass(frozen=True)
class Result:
    """A finished run. As the last value of a notebook's cell, it shows its learning curve."""

    run_dir: Path
    """The run's folder."""
    summary: dict[str, Any]
    """The contents of its summary.json."""

    def _repr_html_(self) -> str:
        from asyncrl.runner.monitoring.notebook import describe_run

        return describe_run(self.run_dir, self.summary)


def run(config: ConfigSource = None, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Result:
    """Train, and return when a limit is reached.

    `config` is a Config or the path of a settings file. Keywords are named as the flags are, and win over it.
    Raises SettingsError before anything starts, and RunError if the run fails. Ctrl-C saves and then raises
    KeyboardInterrupt; SIGTERM saves and then raises SystemExit.
    """
    fill_standard_streams()
    given, stop = gather_settings(config, settings), StopRequest()
    with stop.listening():
        if _loop_is_running():  # as in a notebook
            with ThreadPoolExecutor(1) as pool:
                result = pool.submit(asyncio.run, _train(given, stop, callbacks)).result()
        else:
            result = asyncio.run(_train(given, stop, callbacks))
    stop.raise_if_signalled()
    return result


async def run_async(config: ConfigSource = None, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Result:
    """`run` as a coroutine. Cancelling it saves and stops the run."""
    given, stop = gather_settings(config, settings), StopRequest()
    with stop.listening():
        result = await _train(given, stop, callbacks)
    stop.raise_if_signalled()
    return result


def gather_settings(config: ConfigSource, settings: Mapping[str, Any]) -> Given:
    load_plugin(vars(config) if isinstance(config, Config) else {})
    load_plugin(settings)
    overrides = coerce(Config, settings)
    if isinstance(config, Config):
        values = coerce(Config, chosen(config))
        complete = values.keys() == settings_of(Config).keys()  # a run's own Config, which is like its config.json
        base = Given(values, recorded=values if complete else ())
    elif isinstance(config, str | PathLike):
        base = read_settings_file(Path(config).expanduser(), overrides)
    elif config is None:
        base = Given({})
    else:
        raise SettingsError("config must be an asyncrl.Config or the path of a file. Pass a dict as run(**settings).")
    recorded, from_file = base.recorded - overrides.keys(), base.from_file - overrides.keys()
    return Given(merge_settings(base, overrides), recorded, from_file=from_file, was_auto=base.was_auto)


def exit_if_imported_by_worker() -> None:
    process = multiprocessing.current_process()
    if getattr(process, "_inheriting", False) and process.name.startswith("asyncrl "):
        sys.exit(NO_MAIN_GUARD)


async def _train(given: Mapping[str, Any], stop: StopRequest, callbacks: Sequence[Callback]) -> Result:
    exit_if_imported_by_worker()
    callbacks = check_callbacks(callbacks)
    server = early_server() if _expects_fork_server(given) else nullcontext()
    with server, importing_torch():  # only now, since a refused setting need not wait for it
        with without_collections():
            from asyncrl.runner.launch import train
            from asyncrl.runner.torchrun import train_as

        if rank := Rank.from_environment():
            return Result(*await train_as(rank, given, stop, callbacks))
        return Result(*await train(given, stop, callbacks))


def _expects_fork_server(given: Mapping[str, Any]) -> bool:
    """A guess, made before there is a plan. A server is started later if it is needed, and ended if it is not."""
    built_in = str(given.get("env")).startswith(("doom_", "atari_", "toy_")) and not given.get("plugin")
    forks_directly = built_in and "torch" not in sys.modules and not Path("/dev/nvidiactl").exists()
    return not (forks_directly or given.get("serial_mode") is True)


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
