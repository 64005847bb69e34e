"""Bringing a checkpoint of an earlier format up to the current one, as it is read."""

from typing import Any

from torch import Tensor

from asyncrl.runs.files import FORMAT_VERSION

_EPSILON_OF_VERSION_1 = 1e-5


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    for version in range(checkpoint["format_version"], FORMAT_VERSION):
        _FROM_VERSION[version](checkpoint)
    return checkpoint | {"format_version": FORMAT_VERSION}


def _from_version_1(checkpoint: dict[str, Any]) -> None:
    """Its normalisers added a constant to the variance. It stored float32 and did not shift one-sided actions."""
    checkpoint["spaces"] |= {"float64": False, "centered": False}
    for weights in (checkpoint["model"], checkpoint["learner"].get("target") or {}):
        for name in list(weights):
            if name.startswith(("inputs.per_leaf.", "returns.")) and name.endswith(".variance"):
                variance: Tensor = weights[name] + _EPSILON_OF_VERSION_1
                weights |= {name: variance, name.replace(".variance", ".inverse_std"): variance.rsqrt()}


_FROM_VERSION = {1: _from_version_1}
