"""The wrappers that `--env_wrappers` names."""

import contextlib
import copy
import inspect
import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector import VectorEnv

from asyncrl.core import user_code
from asyncrl.core.errors import SettingsError, nearest
from asyncrl.core.spaces import MASK
from asyncrl.envs.turns import is_turn_based
from asyncrl.envs.wrappers import MaskCopiedToInfo

TRUSTED = frozenset(
    {
        *("AddRenderObservation", "AtariPreprocessing", "DelayObservation", "DiscretizeObservation"),
        *("DtypeObservation", "FilterObservation", "FlattenObservation", "FrameStackObservation"),
        *("GrayscaleObservation", "MaxAndSkipObservation", "NormalizeObservation", "RescaleObservation"),
        *("ReshapeObservation", "ResizeObservation", "TimeAwareObservation"),
        *("ClipAction", "DiscretizeAction", "RepeatAction", "RescaleAction", "StickyAction"),
        *("ClipReward", "NormalizeReward", "TimeLimit"),
    }
)
"""Gymnasium's wrappers that only change observations, actions, rewards or the time limit. Others may write files."""
_FRAME_SKIPS = {"AtariPreprocessing": "frame_skip", "MaxAndSkipObservation": "skip", "RepeatAction": "num_repeats"}
_ARRAYS = ("min_obs", "max_obs", "min_action", "max_action")


@dataclass(frozen=True)
class NamedWrapper:
    """Pickled by name, so that a worker imports the user's module itself."""

    name: str
    kwargs: Mapping[str, Any]

    @property
    def is_gymnasiums(self) -> bool:
        return ":" not in self.name

    @property
    def frame_skip(self) -> int:
        if not (parameter := _FRAME_SKIPS.get(self.name)):
            return 1
        skip = self.kwargs.get(parameter, inspect.signature(self._find()).parameters[parameter].default)
        return skip if type(skip) is int else 1

    def check(self) -> None:
        """Raise if the name or the keywords are wrong."""
        wrapper = self._find()
        try:
            signature = inspect.signature(wrapper)
        except ValueError:  # an extension type
            return
        try:
            signature.bind(None, **self.kwargs)
        except TypeError as error:
            takes = ", ".join(list(signature.parameters)[1:]) or "no keywords"
            raise SettingsError(
                f"--env_wrappers: the keywords do not fit {self.name}: {error}. It takes {takes}."
            ) from None

    def apply(self, env: Any, env_name: str) -> Any:
        kind = _kind(env)
        if not self.is_gymnasiums:
            wrapped = self._find()(env, **copy.deepcopy(self.kwargs))
            if _kind(wrapped) != kind:
                raise SettingsError(
                    f"--env_wrappers: {self.name} got {kind} and returned {_kind(wrapped)}. Return {kind}."
                )
            return wrapped
        if not isinstance(env, gymnasium.Env):
            raise SettingsError(
                f"--env_wrappers: {self.name} wraps one Gymnasium env, and {env_name} is {kind}. "
                "Name a wrapper for that kind of env, as module:Name."
            )
        try:
            return self._find()(env, **{name: _from_json(name, x) for name, x in self.kwargs.items()})
        except gymnasium.error.DependencyNotInstalled:
            raise
        except Exception as error:
            raise SettingsError(
                f"--env_wrappers: {self.name} cannot wrap {env_name}, which at that point has the observations "
                f"{env.observation_space} and the actions {env.action_space}: {error!r}. "
                "Check its keywords and the order of the wrappers."
            ) from None

    def _find(self) -> Callable[..., Any]:
        location, _, attribute = self.name.rpartition(":")
        module = user_code.load(location, "--env_wrappers") if location else gymnasium.wrappers
        try:
            found = getattr(module, attribute, None)
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            raise SettingsError(f"--env_wrappers: {self.name} needs a package: {error}.") from None
        if not callable(found):
            hint = nearest(attribute, vars(module)) or " For your own, use module:Name or path/to/file.py:Name."
            raise SettingsError(f"--env_wrappers: {location or 'gymnasium.wrappers'} has no {attribute!r}.{hint}")
        return found


def named_wrappers(entries: Sequence[Any]) -> tuple[NamedWrapper, ...]:
    """The wrappers of a parsed `env_wrappers` setting. Nothing is imported."""
    return tuple(NamedWrapper(x, {}) if isinstance(x, str) else NamedWrapper(*next(iter(x.items()))) for x in entries)


def check_trusted(entries: Sequence[Any]) -> None:
    """Raise if a saved run's wrappers include any that the user must name."""
    if code := [wrapper.name for wrapper in named_wrappers(entries) if wrapper.name not in TRUSTED]:
        raise SettingsError(
            f"This run's wrappers include custom code ({', '.join(code)}), which runs only if you name it. "
            f"If you trust it, add --env_wrappers {shlex.quote(json.dumps(entries))}, or that list as env_wrappers."
        )


def apply_wrappers(env: Any, wrappers: Sequence[NamedWrapper], env_name: str) -> Any:
    """Wrap `env`, innermost first. It is closed if that fails."""
    try:
        if isinstance(env, gymnasium.Env) and _observes_mask(env):  # a wrapper may flatten or drop that entry
            env = MaskCopiedToInfo(env)
        for wrapper in wrappers:
            env = wrapper.apply(env, env_name)
    except BaseException:
        with contextlib.suppress(Exception):
            env.close()
        raise
    return env


def _observes_mask(env: gymnasium.Env[Any, Any]) -> bool:
    space = getattr(env, "observation_space", None)
    return isinstance(space, Dict) and MASK in space.spaces


def _from_json(name: str, value: Any) -> Any:
    """The type that Gymnasium's wrappers insist on, for a keyword whose type JSON lacks."""
    if name == "dtype":
        return np.dtype(value).type
    if isinstance(value, list):
        return np.array(value, np.float32) if name in _ARRAYS else tuple(value)
    return value


def _kind(env: Any) -> str:
    if isinstance(env, gymnasium.Env | VectorEnv):
        return "a vector env" if isinstance(env, VectorEnv) else "a Gymnasium env"
    if hasattr(env, "possible_agents"):
        return "an AEC env" if is_turn_based(env) else "a parallel env"
    return f"a {type(env).__name__}"
