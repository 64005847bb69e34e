"""The envs, encoders, cores, algorithms and extensions that a user has registered. A run's files hold only names."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from asyncrl.core import user_code
from asyncrl.core.errors import SettingsError, nearest

Factories = dict[str, dict[str, Callable[..., Any]]]

REGISTERED: Factories = {"env": {}, "encoder": {}, "rnn_type": {}, "algo": {}, "extensions": {}}
"""Factories by setting, then by registered name."""
BUILT_IN_CORES = ("gru", "lstm", "mingru", "transformer")
_FUNCTIONS = {
    "env": "register_env",
    "encoder": "register_encoder",
    "rnn_type": "register_core",
    "algo": "register_algorithm",
    "extensions": "register_extension",
}


def register(setting: str, name: str, factory: Callable[..., Any], taken: Iterable[str] = ()) -> None:
    call = f"{_FUNCTIONS[setting]}({name!r}, ...)"
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise SettingsError(f"{call}: the name comes first, and is letters, digits, dots, dashes and underscores.")
    if name in taken:
        raise SettingsError(f"{call}: that name is built in. Choose another.")
    if not callable(factory):
        raise SettingsError(f"{call} takes a class or a function, since each worker builds its own instance.")
    REGISTERED[setting][name] = factory


def find(setting: str, name: str, plugin: str | None = None) -> Callable[..., Any]:
    """Look up a factory. `plugin`, which the run was trained with, is named in the error and never imported."""
    if name not in REGISTERED[setting]:
        if plugin:
            fix = f"If you trust it, add --plugin {shlex.quote(str(plugin))}"
        else:
            fix = "Name the file that does so with --plugin"
        raise SettingsError(
            f"--{setting}={name} has not been registered.{nearest(name, REGISTERED[setting])} "
            f"{fix}, or call asyncrl.{_FUNCTIONS[setting]} first."
        )
    return REGISTERED[setting][name]


def require_registered(record: Mapping[str, Any], built_in_algorithms: Iterable[str]) -> None:
    """Raise if a saved run's algorithm, encoder or core is not registered."""
    if "algo" in record and (algo := str(record["algo"])) not in built_in_algorithms:
        find("algo", algo, record.get("plugin"))
    if encoder := record.get("encoder"):
        find("encoder", str(encoder), record.get("plugin"))
    if "rnn_type" in record and (core := str(record["rnn_type"])) not in BUILT_IN_CORES:
        find("rnn_type", core, record.get("plugin"))


def load_plugin(given: Mapping[str, Any]) -> None:
    """Import `--plugin`, before settings are validated. Pass only the user's settings, never a saved run's."""
    if isinstance(plugin := given.get("plugin"), str) and plugin.strip():
        user_code.load(plugin.strip(), "--plugin")


def factories_of(settings: Mapping[str, Any]) -> Factories:
    """The registered factories that a process needs to build the network and the learner."""
    wanted = {key: settings[key] if isinstance(settings[key], tuple) else [settings[key]] for key in REGISTERED}
    del wanted["env"]  # the env spec carries its own
    return {key: {name: x for name, x in REGISTERED[key].items() if name in names} for key, names in wanted.items()}


def register_factories(factories: Factories) -> None:
    for setting, by_name in factories.items():
        REGISTERED[setting] |= by_name
