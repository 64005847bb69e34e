"""Whether two runs' settings describe one task, so that their scores and rewards can be compared."""

from collections.abc import Mapping
from typing import Any

from asyncrl.config.env_settings import EnvSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.plain_values import comparable
from asyncrl.core.user_code import same_env

_TASK_SETTINGS = (
    "env_kwargs",
    "env_wrappers",
    *(name for name in settings_of(EnvSettings) if name.startswith("atari_")),
)
_EVALUATION_SETTINGS = ("eval_deterministic", "eval_max_episode_steps", "eval_opponent", "eval_env_kwargs")


def task_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """The first setting that makes `new` another task."""
    if not same_env(old["env"], new["env"]):
        return "env"
    # A Doom duel's `open_ports` does not change the task.
    old, new = ({**run, "env_kwargs": run["env_kwargs"] | {"open_ports": None}} for run in (old, new))
    return _first_change(old, new, _TASK_SETTINGS)


def changes_rewards(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return bool(task_change(old, new) or _first_change(old, new, ("reward_scale", "reward_info", "reward_info_coeff")))


def scoring_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """The first setting that makes the scores of `new` not comparable with the best score of `old`."""
    evaluates = bool(new["eval_every_steps"])
    if evaluates != bool(old["eval_every_steps"]):
        return "eval_every_steps"
    return task_change(old, new) or _first_change(old, new, _EVALUATION_SETTINGS if evaluates else ())


def _first_change(old: Mapping[str, Any], new: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if comparable(old[name]) != comparable(new[name])), None)
