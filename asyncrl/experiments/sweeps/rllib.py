"""RLlib's experiment files and Tune's flat configs, as the variants of a sweep. docs/migrating.md has the table."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import gymnasium

from asyncrl.config.context import Settings
from asyncrl.config.rllib_files import is_experiment_file, is_flat_config
from asyncrl.core.errors import SettingsError, nearest
from asyncrl.envs.atari.protocol import named_protocol
from asyncrl.experiments.sweeps.rllib_config import RllibConfig, flatten
from asyncrl.experiments.sweeps.rllib_settings import Translator
from asyncrl.experiments.sweeps.space import GRID, searched

logger = logging.getLogger(__name__)

_ALGORITHMS = {name: name.lower() for name in ("APPO", "IMPALA", "PPO", "A2C", "A3C", "DQN", "APEX", "R2D2")}
_ALGORITHMS["APEX_DQN"] = "apex"
_STOP = {
    **dict.fromkeys(("timesteps_total", "num_env_steps_sampled_lifetime"), "train_for_steps"),
    "time_total_s": "train_for_seconds",
    **dict.fromkeys(("episode_reward_mean", "episode_return_mean"), "stop_at_score"),
}


def is_rllib_file(entries: list[tuple[str, Any]]) -> bool:
    return is_experiment_file(entries) or is_flat_config(entries)


def variants(entries: list[tuple[str, Any]], flags: Mapping[str, Any]) -> dict[str | None, Settings]:
    """The file's experiments by name. A flat config is one experiment, whose algorithm comes from the flags."""
    for name in (names := [name for name, _ in entries]):
        if names.count(name) > 1:
            raise SettingsError(f"{name} is set twice. Keep one.")
    if not is_experiment_file(entries):
        if flags.get("algo") not in _ALGORITHMS.values():
            raise SettingsError(
                "this is the config of one RLlib trial, which does not name its algorithm. "
                f"Add --algo with one of {', '.join(dict.fromkeys(_ALGORITHMS.values()))}."
            )
        return {None: {"run": flags["algo"].upper(), "config": dict(entries)}}
    found: dict[str | None, Settings] = {}
    for name, experiment in entries:
        if not (isinstance(experiment, dict) and "run" in experiment):
            raise SettingsError(f"{name} has no `run`. In RLlib's form, each experiment has run, env, stop and config.")
        samples = "trials" if any(each.kind != GRID for each in searched(experiment)) else "seeds"
        found[name] = {samples if key == "num_samples" else key: value for key, value in experiment.items()}
    return found


def translate(experiment: Settings) -> Settings:
    """The settings for one point of an experiment's grid."""
    rest = dict(experiment)
    run = str(rest.pop("run"))
    if (algo := _ALGORITHMS.get(run.upper())) is None:
        raise SettingsError(
            f"run: {run} is not offered.{nearest(run, _ALGORITHMS)} Choose from {', '.join(_ALGORITHMS)}."
        )
    config, stop = RllibConfig(rest.pop("config", None)), flatten(rest.pop("stop", None), "stop")
    settings: Settings = {"algo": algo}
    if env := config.take("env", rest.pop("env", None)):
        settings["env"] = _current_env(str(env))
    settings |= {name: stop.pop(key) for key in list(stop) if (name := _STOP.get(key.rpartition("/")[2]))}
    logger.info(
        "What an RLlib file leaves out gets asyncrl's default, not RLlib's: see docs/migrating.md for the exceptions. "
        "Each trial's config.json has every value."
    )
    settings = Translator(settings, config).translate()
    if config.inactive:
        logger.info(f"For {run}, these have no effect beside the file's other settings: {', '.join(config.inactive)}.")
    if ignored := [*map(str, rest), *(f"stop.{key}" for key in stop), *config.remaining]:
        logger.warning(f"Warning: for {run}, these have no counterpart, and are left out: {', '.join(ignored)}.")
    return settings


def _current_env(name: str) -> str:
    """A class's dotted path becomes module:class, and a retired Gym id becomes the nearest one that still runs."""
    if class_path := re.fullmatch(r"([\w.]+)\.([A-Z]\w*)", name):
        return f"{class_path[1]}:{class_path[2]}"
    current = name
    if old_atari := re.fullmatch(r"(\w+)Deterministic(-v[04])", name):
        current = f"{old_atari[1]}NoFrameskip{old_atari[2]}"
    elif (versioned := re.fullmatch(r"(\w+)-v\d+", name)) and not named_protocol(name):
        spec = gymnasium.registry.get(name)
        only_raises = spec and callable(spec.entry_point) and spec.entry_point.__module__ == "gymnasium.envs"
        if not spec or only_raises:
            versions = [(x.version or 0, x.id) for x in gymnasium.registry.values() if x.name == versioned[1]]
            current = max(versions, default=(0, name))[1]
    if current != name:
        logger.warning(f"Warning: {name} has been retired. Using {current}, whose scores may differ.")
    return current
