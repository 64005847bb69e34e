"""A run's JSON files, and the format version."""

import json
import math
from pathlib import Path
from typing import Any

from torch import Tensor

from asyncrl.core.errors import SettingsError
from asyncrl.system.files import replacing

FORMAT_VERSION = 2
"""The format of run folders and checkpoints. Raise it when an older release would misread them, and add a migration."""


def check_version(contents: Any, path: Path) -> None:
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise SettingsError(f"{path} was not written by asyncrl: it has no format version.")
    if version > FORMAT_VERSION:
        raise SettingsError(
            f"{path} has format version {version}, and this asyncrl reads up to {FORMAT_VERSION}. Upgrade asyncrl."
        )


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def finite_or_none(values: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return {name: _finite(value) for name, value in values.items()}


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return [finite_or_none(item) if isinstance(item, dict) else item for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


_EPSILON_OF_VERSION_1 = 1e-5


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    for version in range(checkpoint["format_version"], FORMAT_VERSION):
        _FROM_VERSION[version](checkpoint)
    return checkpoint | {"format_version": FORMAT_VERSION}


def _from_version_1(checkpoint: dict[str, Any]) -> None:
    """Version 1 added a constant to the normalisers' variance, stored float32 and did not shift one-sided actions."""
    checkpoint["spaces"] |= {"float64": False, "centered": False}
    for weights in (checkpoint["model"], checkpoint["learner"].get("target") or {}):
        for name in list(weights):
            if name.startswith(("inputs.per_leaf.", "returns.")) and name.endswith(".variance"):
                variance: Tensor = weights[name] + _EPSILON_OF_VERSION_1
                weights |= {name: variance, name.replace(".variance", ".inverse_std"): variance.rsqrt()}


_FROM_VERSION = {1: _from_version_1}
