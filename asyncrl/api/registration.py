"""The `register_` functions. A name that is registered again is replaced."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.core.errors import SettingsError
from asyncrl.core.plugins import BUILT_IN_CORES, register

if TYPE_CHECKING:
    from asyncrl.extensions.base import Extension
    from asyncrl.models.custom_algorithm import Algorithm


def register_env(name: str, factory: Callable[..., Any]) -> None:
    """Let `env=name` stand for a function or class that builds a Gymnasium env or vector env."""
    from asyncrl.envs.registry import built_in_envs

    register("env", name, factory, taken=built_in_envs())


def register_encoder(name: str, factory: Callable[..., Any]) -> None:
    """Let `encoder=name` stand for `factory(observation_space, **encoder_kwargs)`, which builds a torch module.

    The module gets a batch of N observations as float tensors, nested as the space is, and returns [N, features].
    Images are [N, channels, height, width] and scaled, other Boxes are standardised, and discrete values are one-hot.
    """
    register("encoder", name, factory)


def register_core(name: str, factory: Callable[..., Any]) -> None:
    """Let `rnn_type=name` stand for `factory(input_size, rnn_size, **rnn_kwargs)`, which builds a torch module.

    The module has a `state_size`. It maps features [T, B, input_size], `first` [T, B] and state [B, state_size] to
    outputs [T, B, any size] and the final state. It must reset the state before each `first` timestep.
    """
    register("rnn_type", name.lower() if isinstance(name, str) else name, factory, taken=BUILT_IN_CORES)


def register_algorithm(name: str, algorithm: "type[Algorithm]") -> None:
    """Let `algo=name` stand for a subclass of `asyncrl.Algorithm`. Letter case does not matter."""
    from asyncrl.models.custom_algorithm import Algorithm

    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise SettingsError(f"register_algorithm({name!r}, ...) takes a subclass of asyncrl.Algorithm.")
    register("algo", name.lower() if isinstance(name, str) else name, algorithm, taken=ALGORITHMS)


def register_extension(name: str, extension: "type[Extension]") -> None:
    """Let `extensions=[name]` add a subclass of `asyncrl.Extension` to the learner."""
    from asyncrl.extensions.base import Extension
    from asyncrl.extensions.registry import BUILT_IN

    if not (isinstance(extension, type) and issubclass(extension, Extension)):
        raise SettingsError(f"register_extension({name!r}, ...) takes a subclass of asyncrl.Extension.")
    register("extensions", name, extension, taken=BUILT_IN)
