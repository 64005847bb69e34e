"""Reinforcement learning as fast as one machine allows.

The names in `__all__` and the commands are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncrl.api.registration import (
        register_algorithm,
        register_core,
        register_encoder,
        register_env,
        register_extension,
    )
    from asyncrl.api.sampler import Sampler
    from asyncrl.api.training import Result, run, run_async
    from asyncrl.config.settings import Config
    from asyncrl.core.errors import RunError, SettingsError
    from asyncrl.evaluation.policy import Policy, load_policy
    from asyncrl.evaluation.recording import Recording, record_video
    from asyncrl.evaluation.saved_env import make_env
    from asyncrl.evaluation.scoring import evaluate_run
    from asyncrl.extensions.base import Extension
    from asyncrl.models.custom_algorithm import Algorithm
    from asyncrl.runner.callbacks import Callback

__version__ = "0.1.0"
__all__ = [
    "Algorithm",
    "Callback",
    "Config",
    "Extension",
    "Policy",
    "Recording",
    "Result",
    "RunError",
    "Sampler",
    "SettingsError",
    "evaluate_run",
    "load_policy",
    "make_env",
    "record_video",
    "register_algorithm",
    "register_core",
    "register_encoder",
    "register_env",
    "register_extension",
    "run",
    "run_async",
]

# Loaded on first use, so that `--help` and workers that only step envs never import torch.
_MODULES = {
    "Algorithm": "models.custom_algorithm",
    "Callback": "runner.callbacks",
    "Config": "config.settings",
    "Extension": "extensions.base",
    "Policy": "evaluation.policy",
    "Recording": "evaluation.recording",
    "Result": "api.training",
    "RunError": "core.errors",
    "Sampler": "api.sampler",
    "SettingsError": "core.errors",
    "evaluate_run": "evaluation.scoring",
    "load_policy": "evaluation.policy",
    "make_env": "evaluation.saved_env",
    "record_video": "evaluation.recording",
    "register_algorithm": "api.registration",
    "register_core": "api.registration",
    "register_encoder": "api.registration",
    "register_env": "api.registration",
    "register_extension": "api.registration",
    "run": "api.training",
    "run_async": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"asyncrl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
