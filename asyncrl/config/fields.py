"""How a setting is declared, and how a flag, a file's entry or a keyword becomes its typed value."""

import dataclasses
import enum
import functools
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from asyncrl.config.other_names import EQUIVALENT_ALGORITHMS, equivalent_settings
from asyncrl.config.plain_values import decode, encode
from asyncrl.core.errors import nearest, refuse


class _Auto(enum.Enum):
    AUTO = "auto"

    def __repr__(self) -> str:
        return "auto"


T = typing.TypeVar("T")

AUTO: Any = _Auto.AUTO
"""The value of a setting that asyncrl chooses automatically."""

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_ALIASES = {"train_for_env_steps": "train_for_frames", "num_batches_per_epoch": "circular_buffer_size"}
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9}


@dataclasses.dataclass(frozen=True)
class SettingSpec:
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    registered_choices: Collection[str] = ()
    """A live view of the choices that users have registered."""
    low: float | None = None
    high: float | None = None
    parse: Callable[[Any], Any] | None = None
    value_type: Any = None
    optional: bool = False


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declare a dataclass field. It stays AUTO until resolved, which distinguishes the user's values from defaults."""
    return dataclasses.field(default=AUTO, metadata={"spec": SettingSpec(default, help, **rules)})


@functools.cache
def settings_of(cls: type) -> Mapping[str, SettingSpec]:
    """The settings of a dataclass, by name."""
    found = {}
    for field in dataclasses.fields(cls):
        union = typing.get_origin(field.type) in (types.UnionType, typing.Union)
        members = typing.get_args(field.type) if union else (field.type,)
        base = typing.get_origin(members[0]) or members[0]
        found[field.name] = dataclasses.replace(field.metadata["spec"], value_type=base, optional=type(None) in members)
    return types.MappingProxyType(found)


def defaults(cls: type) -> dict[str, Any]:
    return {name: spec.default for name, spec in settings_of(cls).items()}


def canonical(name: str) -> str:
    name = name.strip().replace("-", "_")
    return _ALIASES.get(name, name)


def unknown_setting(key: str, known: Collection[str]) -> str:
    if counterparts := equivalent_settings(canonical(key)):
        for name in counterparts:
            if name in known:
                return f"--{key} is another library's name. Here, use --{name}, whose units --help gives."
        return f"--{key} is not a setting. --help lists them all."
    return f"--{key} is not a setting.{nearest(canonical(key), known, '--') or ' --help lists them all.'}"


def coerce(cls: type, raw: Mapping[str, Any]) -> dict[str, Any]:
    """Typed values for settings of `cls`. One error reports every bad name and value."""
    known, values, problems = settings_of(cls), {}, []
    for key, value in raw.items():
        name = canonical(key)
        if name not in known:
            problems.append(unknown_setting(key, known))
            continue
        try:
            values[name] = _convert(known[name], value)
        except ValueError as error:
            problems.append(f"--{key}={value!s:.80}: {error}")
    refuse(problems)
    return values


def build(cls: type[T], raw: Mapping[str, Any]) -> T:
    """An instance of `cls`, with the base default for each setting that `raw` omits or sets to AUTO."""
    return cls(**defaults(cls) | {name: value for name, value in coerce(cls, raw).items() if value is not AUTO})


def _convert(spec: SettingSpec, value: Any) -> Any:
    word = value.strip().lower() if isinstance(value, str) else None
    free_text = spec.value_type is str and not spec.choices and spec.parse is None
    if value is AUTO or (word == "auto" and not free_text):
        return AUTO
    if spec.optional and (value is None or (word in ("none", "null") and not free_text)):
        return None
    if spec.parse:
        return spec.parse(value)
    if spec.choices:
        if word not in (choices := (*spec.choices, *spec.registered_choices)):
            meant = EQUIVALENT_ALGORITHMS.get(word or "", str(value))
            raise ValueError(f"choose from {', '.join(choices)}.{nearest(meant, choices)}")
        return word
    converted = _PARSERS[spec.value_type](value)
    for number in converted if isinstance(converted, tuple) else (converted,):
        if spec.low is not None and number < spec.low:
            raise ValueError(f"must be at least {spec.low:g}.")
        if spec.high is not None and number > spec.high:
            raise ValueError(f"must be at most {spec.high:g}.")
    return converted


def _decimal(value: Any) -> Decimal:
    problem = ValueError("must be a number, such as 0.5, 2000000, 2e6 or 2M.")
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise problem
    text = str(value).strip().lower()
    scale = _SUFFIXES.get(text[-1:], 1)
    try:
        number = Decimal(text[:-1] if scale > 1 else text)
        if math.isfinite(float(number) * scale):
            return number * scale
    except (InvalidOperation, ValueError):
        pass
    raise problem


def parse_float(value: Any) -> float:
    return float(_decimal(value))


def parse_int(value: Any) -> int:
    number = _decimal(value)
    if number != number.to_integral_value():
        raise ValueError("must be a whole number.")
    return int(number)


def parse_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("must be some text.")
    return str(os.fspath(value))


def parse_json(value: Any, example: str) -> Any:
    """Decode `value` if it is still text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError(f"must be JSON, such as '{example}'.") from None


def parse_names(value: Any) -> tuple[str, ...]:
    names = value.strip("[] ").replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
        raise ValueError("must be a list of names, such as: position velocity.")
    return tuple(dict.fromkeys(name.strip("\"'") if isinstance(value, str) else name for name in names))


def _parse_bool(value: Any) -> bool:
    try:
        return BOOLEANS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("must be true or false.") from None


def _parse_ints(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = value.strip("[]() ").replace(",", " ").split()
    return tuple(parse_int(item) for item in (value if isinstance(value, list | tuple) else [value]))


def _parse_mapping(value: Any) -> dict[str, Any]:
    example = '{"size": 5}'
    value = parse_json(value, example)
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"must map names to values, such as '{example}'.")
    try:
        mapping = decode(encode(dict(value)))  # a copy, identical to what a saved run reads back
    except RecursionError:
        raise ValueError("is nested too deeply, or contains itself.") from None
    if not (isinstance(mapping, dict) and mapping.keys() == value.keys()):
        raise ValueError(f"must map names to values, such as '{example}'.")
    return mapping


_PARSERS: dict[type, Callable[[Any], Any]] = {
    bool: _parse_bool,
    int: parse_int,
    float: parse_float,
    str: parse_text,
    tuple: _parse_ints,
    dict: _parse_mapping,
}
