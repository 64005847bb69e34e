"""Lossless JSON encoding of keyword arguments.

JSON has no tuples, no NaN or infinity and only text keys. Each of those is written as an object with one reserved key.
"""

import math
from collections.abc import Mapping
from typing import Any

_TUPLE, _FLOAT, _PAIRS = "__tuple__", "__float__", "__dict__"
_SCALARS = (str, int, float, bool, type(None))
# Containers compare their items by identity first, so settings that hold this one NaN are equal.
_NOT_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}


def encode(value: Any) -> Any:
    """The JSON form of a value. Raises ValueError for a value that `decode` could not restore."""
    if isinstance(value, float):  # includes NumPy's float64
        return float(value) if math.isfinite(value) else {_FLOAT: str(float(value))}
    if type(value) in _SCALARS:
        return value
    if type(value) is list:
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {_TUPLE: [encode(item) for item in value]}
    if type(value) is not dict:
        raise ValueError(
            f"must hold plain values, which can be saved, and a {type(value).__name__} is not one. "
            "Pass other objects in through a lambda."
        )
    if all(type(key) is str for key in value):
        return {key: encode(item) for key, item in value.items()}
    if not all(type(key) in _SCALARS for key in value):
        raise ValueError("must have text or numbers as its keys. Pass other objects in through a lambda.")
    return {_PAIRS: [[encode(key), encode(item)] for key, item in value.items()]}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    try:
        if value.keys() == {_TUPLE}:
            return tuple(decode(item) for item in value[_TUPLE])
        if value.keys() == {_FLOAT}:
            return _NOT_FINITE[value[_FLOAT]]
        if value.keys() == {_PAIRS}:
            return {decode(key): decode(item) for key, item in value[_PAIRS]}
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"holds {value!s:.60}, whose key is reserved. Rename it.") from None
    return {key: decode(item) for key, item in value.items()}


def encode_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Typed settings, ready for `json.dumps`. `coerce` reads them back."""
    return {name: encode(value) if isinstance(value, dict) else value for name, value in settings.items()}


def comparable(value: Any) -> Any:
    """A JSON value that is equal for settings that mean the same, even if one has been through plain JSON."""
    if isinstance(value, Mapping):
        return {str(key): comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
