"""The first call of a factory, which must already ask for what a tensor env would be trained with."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from asyncrl.core.seeds import seeded_globals
from asyncrl.envs.spec import EnvSpec
from asyncrl.envs.tensor.vector_view import VectorView

_TENSOR_ENVS = {"cpu": 256, "gpu": 4096}


@dataclass(frozen=True)
class TensorOptions:
    """What the factory is asked for, in case it returns a tensor env. None leaves it the factory's default."""

    num_envs: int | None = None
    device: str | None = None
    seed: int = 0
    render_mode: str | None = None


def build_first(env_spec: EnvSpec, index: int, options: TensorOptions) -> Any:
    """Only a tensor env gets `num_envs` and `device`, so any other env that was given them is built again."""
    parameters = inspect.signature(env_spec.factory).parameters
    device = options.device or ("cuda" if "device" in parameters and torch.cuda.is_available() else "cpu")
    on_gpu = options.device != "cpu" and "num_envs" in parameters and torch.cuda.is_available()
    fallbacks = {"num_envs": _TENSOR_ENVS["gpu" if on_gpu else "cpu"], "device": device}
    extra = {
        name: getattr(options, name) or fallback
        for name, fallback in fallbacks.items()
        if name in parameters
        and name not in env_spec.kwargs
        and (getattr(options, name) or parameters[name].default is inspect.Parameter.empty)
    }
    with seeded_globals(options.seed):
        built = env_spec.build(index, options.seed, options.render_mode, **extra)
    if isinstance(built, VectorView) or not extra:
        return built
    built.close()
    return env_spec.build(index)
