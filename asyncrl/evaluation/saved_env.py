"""Building the env that a run was trained on."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

import gymnasium

from asyncrl.config.env_settings import EnvSettings
from asyncrl.config.fields import build, coerce, settings_of
from asyncrl.config.plain_values import decode, encode
from asyncrl.config.resume import DEPEND_ON_ENV_NAME
from asyncrl.config.sample_factory import ENV_NAMES, translate_env_name
from asyncrl.config.settings import EnvLike
from asyncrl.core import plugins
from asyncrl.core.errors import SettingsError, UntrustedEnvError
from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.envs.doom.tasks import DOOM_MATCHES
from asyncrl.envs.named_wrappers import check_trusted
from asyncrl.envs.registry import built_in_envs, find_env_spec, refers_to_code
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.suites import kwargs_may_name_code
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.hub import REMOVED, local_path
from asyncrl.runs.lookup import PathLike
from asyncrl.runs.record import Record


def saved_env_spec(
    record: Record, env: EnvLike | None, changes: Mapping[str, Any] = {}, wrappers: list[Any] | None = None
) -> EnvSpec:
    """The spec of the run's env, or of `env` with the run's `env_kwargs` and settings. `wrappers` replace the run's."""
    if env is None and (refers_to_code(record["env"]) or kwargs_may_name_code(record)):
        raise UntrustedEnvError(record["env"])
    if env is None and record["task_source"] == "code":
        plugins.find("env", record["env"], record.get("plugin"))
    kwargs, settings = _split_atari_settings(changes)
    saved = dict(vars(build(EnvSettings, {name: record[name] for name in settings_of(EnvSettings) if name in record})))
    saved["critic_obs_keys"] = record.get("critic_obs_keys", ())
    if wrappers is None:
        check_trusted(saved["env_wrappers"])
    else:
        saved["env_wrappers"] = wrappers
    sticky = settings.get("atari_sticky_actions", kwargs.get("repeat_action_probability"))
    if sticky not in (None, saved["atari_sticky_actions"]) and "atari_noop_max" in record["auto"]:
        saved["atari_noop_max"] = None  # it followed from the old sticky actions
    if env not in (None, record["env"]):
        saved |= dict.fromkeys(name for name in DEPEND_ON_ENV_NAME if name in record["auto"])
        if not (isinstance(env, str) and named_protocol(env)):
            saved = {name: value for name, value in saved.items() if not name.startswith("atari_")}
    kwargs = saved_kwargs(record, "env_kwargs") | kwargs
    if removed := [name for name, value in kwargs.items() if REMOVED in repr(value)]:
        example = shlex.quote(json.dumps(encode({**changes, **dict.fromkeys(removed, "...")})))
        raise SettingsError(
            f"The env's argument {removed[0]} was left out when this run was pushed, as a path, a URL or a credential. "
            f"Give it with --eval_env_kwargs {example}, or to make_env as a keyword."
        )
    return find_env_spec(record["env"] if env is None else env, kwargs, saved | settings)


def saved_kwargs(record: Record, setting: str) -> dict[str, Any]:
    """A run's keyword arguments for its env. The run may be a stranger's, so it cannot open a Doom match's ports."""
    kwargs = decode(record.get(setting, {}))
    return {name: x for name, x in kwargs.items() if not (name == "open_ports" and record["env"] in DOOM_MATCHES)}


def make_env(
    name_or_run_dir: PathLike,
    render_mode: str | None = None,
    env_wrappers: list[Any] | str | None = None,
    **env_kwargs: Any,
) -> gymnasium.Env[Any, Any]:
    """One env, just as a policy sees it in training: by any name that `--env` takes, or from a run's folder.

    Keywords that begin with `atari_` are those settings. An Atari env plays whole games and returns raw rewards.
    `env_wrappers` is that setting, and replaces a run's.
    """
    given = {} if env_wrappers is None else coerce(EnvSettings, {"env_wrappers": env_wrappers})
    name, folder = str(name_or_run_dir), RunFolder(local_path(name_or_run_dir))
    known = isinstance(name_or_run_dir, str) and (
        name in {*built_in_envs(), *ENV_NAMES, *plugins.REGISTERED["env"], *gymnasium.registry}
    )
    if known or not folder.path.is_dir():
        kwargs, settings = _split_atari_settings(env_kwargs)
        return find_env_spec(translate_env_name(name), kwargs, settings | given).make(render_mode=render_mode)
    record = folder.read_record()
    if refers_to_code(record["env"]):
        raise SettingsError(f"This run's env is custom code ({record['env']}). Build it yourself, or name it here.")
    return saved_env_spec(record, None, env_kwargs, given.get("env_wrappers")).make(render_mode=render_mode)


def _split_atari_settings(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    settings = {name: value for name, value in keywords.items() if name.startswith("atari_")}
    return {name: value for name, value in keywords.items() if name not in settings}, coerce(EnvSettings, settings)
