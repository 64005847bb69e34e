"""Building the env that a run was trained on."""

from pathlib import Path
from typing import Any

import gymnasium

from asyncrl.config.settings import EnvLike
from asyncrl.envs.registry import built_in_tasks, find_task, names_code
from asyncrl.envs.task import Task
from asyncrl.errors import NeedsEnv, SettingsError
from asyncrl.playing.source import PathLike
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.record import Record


def task_of(record: Record, env: EnvLike | None) -> Task:
    """The run's task, or `env` with the run's `env_kwargs`."""
    if env is None and names_code(record["env"]):
        raise NeedsEnv(record["env"])
    return find_task(record["env"] if env is None else env, record["env_kwargs"])


def make_env(name_or_run_dir: PathLike, render_mode: str | None = None, **env_kwargs: Any) -> gymnasium.Env[Any, Any]:
    """One env, just as a policy sees it in training: by any name that `--env` takes, or from a run's folder."""
    name, folder = str(name_or_run_dir), RunFolder(Path(name_or_run_dir).expanduser())
    known = isinstance(name_or_run_dir, str) and (name in built_in_tasks() or name in gymnasium.registry)
    if known or not folder.path.is_dir():
        return find_task(name, env_kwargs).make(render_mode=render_mode)
    record = folder.read_record()
    if names_code(record["env"]):
        raise SettingsError(f"This run's env is code of its own ({record['env']}). Build it yourself, or name it here.")
    return find_task(record["env"], record["env_kwargs"] | env_kwargs).make(render_mode=render_mode)
