"""Reading a command line against dataclasses of settings, and writing its help."""

import json
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from asyncrl.config.fields import (
    AUTO,
    BOOLEANS,
    SettingSpec,
    T,
    build,
    canonical,
    defaults,
    settings_of,
    unknown_setting,
)
from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError, refuse


def split_arguments(arguments: Sequence[str], groups: Sequence[type]) -> tuple[list[str], dict[str, Any]]:
    """The positional arguments, and each flag's value, still as text."""
    known = {name: spec for group in groups for name, spec in settings_of(group).items()}
    positionals, flags, rest = [], dict[str, Any](), list(arguments)

    def next_is_value() -> bool:
        return bool(rest) and not rest[0].startswith("--")

    while rest:
        argument = rest.pop(0)
        if not argument.startswith("--"):
            positionals.append(argument)
            continue
        key, equals, text = argument[2:].partition("=")
        spec, values = known.get(canonical(key)), [text] if equals else []
        if spec and spec.value_type is tuple:
            while next_is_value():
                values.append(rest.pop(0))
        elif spec and spec.value_type is bool and not equals:
            values = [rest.pop(0) if next_is_value() and rest[0].lower() in (*BOOLEANS, "auto") else "true"]
        elif not equals and next_is_value():
            values = [rest.pop(0)]
        elif spec and not equals:
            raise SettingsError(f"--{key} needs a value. {spec.help}")
        flags.pop(key, None)  # so that the last mention wins, however it is spelt
        flags[key] = " ".join(values)
    return positionals, flags


def refuse_unknown(flags: dict[str, Any], groups: Sequence[type]) -> None:
    known = [name for group in groups for name in settings_of(group)]
    refuse([unknown_setting(key, known) for key in flags if canonical(key) not in known])


def take_flags(flags: dict[str, Any], group: type[T]) -> T:
    """Remove the flags that belong to one group, and read them."""
    names = defaults(group)
    return build(group, {key: flags.pop(key) for key in list(flags) if canonical(key) in names})


def format_help(usage: str, about: str, groups: Sequence[type]) -> str:
    width = min(shutil.get_terminal_size().columns, 110)
    lines = [f"usage: {usage}", "", textwrap.fill(about, width)]
    for group in groups:
        lines += ["", f"{group.__doc__}:"]
        for name, spec in settings_of(group).items():
            lines.append(f"  --{name}{_placeholder(spec)}{_default(name, spec)}")
            lines.append(textwrap.fill(spec.help, width, initial_indent=" " * 6, subsequent_indent=" " * 6))
    return "\n".join(lines)


def format_value(value: Any) -> str:
    """A value as it would be typed."""
    if value is AUTO or value is None:
        return "auto" if value is AUTO else "none"
    if isinstance(value, tuple) and not any(isinstance(item, tuple) for item in value):
        return " ".join(map(str, value)) or "[]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value)


def _default(name: str, spec: SettingSpec) -> str:
    """Nothing where the help gives the default itself. A training setting's base value is often replaced."""
    if name == "env" or "(default" in spec.help or "by default" in spec.help:
        return ""
    label = "base default" if settings_of(Config).get(name) == spec else "default"
    return f"  ({label}: {format_value(spec.default)})"


def _placeholder(spec: SettingSpec) -> str:
    if spec.value_type is tuple and spec.parse:
        return " NAME ..."
    if spec.choices:
        return f" {'|'.join(spec.choices)}"
    return {bool: "", int: " N", float: " X", tuple: " N ...", dict: " JSON", list: " JSON"}.get(
        spec.value_type, " TEXT"
    )
