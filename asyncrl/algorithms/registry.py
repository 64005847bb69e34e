"""The algorithms, by name."""

import importlib
from collections.abc import Mapping
from typing import Any

from asyncrl.algorithms.custom import CUSTOM
from asyncrl.algorithms.spec import AlgorithmSpec
from asyncrl.config.fields import AUTO

# The files in this folder, in the order of `asyncrl list`. Each has a list named SPECS.
# The first is the default algorithm.
_MODULES = (
    "appo",
    "impala",
    "ppo",
    "a2c",
    "a3c",
    "sac",
    "r2d2",
    "apex",
    "btr",
    "rainbow",
    "drqn",
    "dqn",
    "c51",
    "iqn",
    "advantage_learning",
    "dpp",
    "munchausen",
    "sarsa",
    "residual_dqn",
    "pqn",
)

ALGORITHMS: dict[str, AlgorithmSpec] = {
    spec.name: spec for module in _MODULES for spec in importlib.import_module(f"asyncrl.algorithms.{module}").SPECS
}
DEFAULT_ALGORITHM = next(iter(ALGORITHMS))


def algorithm_spec(name: str) -> AlgorithmSpec:
    """The spec of a built-in algorithm, or of one that the user has registered."""
    return ALGORITHMS.get(name) or CUSTOM.derive(name=name)


def requested_spec(settings: Mapping[str, Any]) -> AlgorithmSpec:
    """The spec for settings that are not yet resolved, and so may not name an algorithm."""
    name = settings.get("algo", AUTO)
    return algorithm_spec(DEFAULT_ALGORITHM if name is AUTO else name)
