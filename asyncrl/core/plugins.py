"""The envs, encoders and algorithms that a user has registered. A run's files hold only their names."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from asyncrl.core import user_code
from asyncrl.core.errors import SettingsError, nearest

Parts = dict[str, dict[str, Callable[..., Any]]]

REGISTERED: Parts = {"env": {}, "encoder": {}, "algo": {}}
"""By the setting that names them."""
_FUNCTIONS = {"env": "register_env", "encoder": "register_encoder", "algo": "register_algorithm"}


def register(setting: str, name: str, part: Callable[..., Any], taken: Iterable[str] = ()) -> None:
    call = f"{_FUNCTIONS[setting]}({name!r}, ...)"
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise SettingsError(f"{call}: the name comes first, and is letters, digits, dots, dashes and underscores.")
    if name in taken:
        raise SettingsError(f"{call}: that name is built in. Choose another.")
    if not callable(part):
        raise SettingsError(f"{call} takes a class or a function, since each worker builds its own.")
    REGISTERED[setting][name] = part


def find(setting: str, name: str, plugin: str | None = None) -> Callable[..., Any]:
    """`plugin` is the one that a run was trained with. It is only named, never imported."""
    if name not in REGISTERED[setting]:
        fix = (
            f"If you trust it, add --plugin {shlex.quote(str(plugin))}"
            if plugin
            else "Name the file that does so with --plugin"
        )
        raise SettingsError(
            f"--{setting}={name} has not been registered.{nearest(name, REGISTERED[setting])} "
            f"{fix}, or call asyncrl.{_FUNCTIONS[setting]} first."
        )
    return REGISTERED[setting][name]


def require_parts(record: Mapping[str, Any], built_in_algorithms: Iterable[str]) -> None:
    """Refuse a run's settings if its algorithm or encoder is not registered."""
    if "algo" in record and (algo := str(record["algo"])) not in built_in_algorithms:
        find("algo", algo, record.get("plugin"))
    if encoder := record.get("encoder"):
        find("encoder", str(encoder), record.get("plugin"))


def load_plugin(given: Mapping[str, Any]) -> None:
    """Only for settings that are the user's own, and before they are checked."""
    if isinstance(plugin := given.get("plugin"), str) and plugin.strip():
        user_code.load(plugin.strip(), "--plugin")


def parts_of(algo: str, encoder: str | None) -> Parts:
    """What a process needs to build the network."""
    wanted = {"algo": algo, "encoder": encoder or ""}
    return {key: {name: REGISTERED[key][name]} for key, name in wanted.items() if name in REGISTERED[key]}


def register_parts(parts: Parts) -> None:
    for setting, by_name in parts.items():
        REGISTERED[setting] |= by_name
