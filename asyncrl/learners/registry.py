"""Algorithms by name."""

from typing import Any

from asyncrl.config.q_settings import REPLAY_ALGORITHMS
from asyncrl.config.settings import Config
from asyncrl.core.spaces import Spaces
from asyncrl.learners.a3c import A3c
from asyncrl.learners.actor_critic import ActorCriticAlgorithm
from asyncrl.learners.appo import Appo
from asyncrl.learners.base import BaseAlgorithm
from asyncrl.learners.custom import CustomAlgorithm
from asyncrl.learners.dqn import Dqn
from asyncrl.learners.ppo import Ppo
from asyncrl.learners.pqn import Pqn

_ALGORITHMS: dict[str, type[BaseAlgorithm[Any]]] = {
    "appo": Appo,
    "impala": ActorCriticAlgorithm,
    "ppo": Ppo,
    "a2c": ActorCriticAlgorithm,
    "a3c": A3c,
    "pqn": Pqn,
    **dict.fromkeys(REPLAY_ALGORITHMS, Dqn),
}


def make_algorithm(config: Config, spaces: Spaces) -> BaseAlgorithm[Any]:
    return _ALGORITHMS.get(config.algo, CustomAlgorithm)(config, spaces)
