"""Algorithms by name."""

from typing import Any

from asyncrl.config.settings import Config
from asyncrl.learners.appo import Appo
from asyncrl.learners.base import Algorithm
from asyncrl.spaces import Spaces

_ALGORITHMS = {"appo": Appo}


def make_algorithm(config: Config, spaces: Spaces) -> Algorithm[Any]:
    return _ALGORITHMS[config.algo](config, spaces)
