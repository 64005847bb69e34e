"""Reinforcement learning as fast as one machine allows.

The names in `__all__` and the commands are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncrl.config.settings import Config
    from asyncrl.errors import RunError, SettingsError
    from asyncrl.models.own_algorithm import Algorithm
    from asyncrl.playing.evaluation import evaluate_run
    from asyncrl.playing.policy import Policy, load_policy
    from asyncrl.playing.rebuild import make_env
    from asyncrl.registering import register_algorithm, register_encoder, register_env
    from asyncrl.runner.api import Result, run, run_async
    from asyncrl.runner.callbacks import Callback
    from asyncrl.runner.sampler import Sampler

__version__ = "0.1.0"
__all__ = [
    "Algorithm",
    "Callback",
    "Config",
    "Policy",
    "Result",
    "RunError",
    "Sampler",
    "SettingsError",
    "evaluate_run",
    "load_policy",
    "make_env",
    "register_algorithm",
    "register_encoder",
    "register_env",
    "run",
    "run_async",
]

# Loaded on first use, so that `--help` and workers that only step envs never import torch.
_HOMES = {
    "Algorithm": "models.own_algorithm",
    "Callback": "runner.callbacks",
    "Config": "config.settings",
    "Policy": "playing.policy",
    "Result": "runner.api",
    "RunError": "errors",
    "Sampler": "runner.sampler",
    "SettingsError": "errors",
    "evaluate_run": "playing.evaluation",
    "load_policy": "playing.policy",
    "make_env": "playing.rebuild",
    "register_algorithm": "registering",
    "register_encoder": "registering",
    "register_env": "registering",
    "run": "runner.api",
    "run_async": "runner.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"asyncrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
