"""Wrappers that expose an env's action mask, unnormalised return and final observations to the env batches."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import MASK
from asyncrl.envs.outputs import RAW_RETURN, autoreset_mode, read_reward, unwrapped

_MASK_METHOD = "action_masks"
"""The method that Stable-Baselines3's MaskablePPO calls."""


def adapt(env: Any) -> Any:
    """A Gymnasium env or vector env, with whichever of the wrappers it needs."""
    _record_raw_returns(env)
    if isinstance(env, gymnasium.Env):
        return MaskInInfo(env) if env.has_wrapper_attr(_MASK_METHOD) else env
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv) and autoreset_mode(env) == AutoresetMode.SAME_STEP:
        inner.envs = [_CopiedFinalObservation(sub_env) for sub_env in inner.envs]
    if owner := next((layer for layer in layers(env) if hasattr(layer, _MASK_METHOD)), None):
        return _VectorMaskInInfo(env, getattr(owner, _MASK_METHOD))
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", _MASK_METHOD)):
        return _VectorMaskInInfo(env, lambda: inner.call(_MASK_METHOD))
    return env


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the env."""
    yield env
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from layers(env.env)


def normalizes_rewards(env: Any) -> bool:
    """Whether `adapt` found a wrapper that normalises rewards."""
    inner = unwrapped(env)
    envs = (env, *inner.envs) if isinstance(inner, SyncVectorEnv) else (env,)
    return any(
        isinstance(layer, _RecordRawReturn | _VectorRecordRawReturn) for sub_env in envs for layer in layers(sub_env)
    )


def _record_raw_returns(env: Any) -> None:
    """Sum the rewards from just below the innermost wrapper that normalises them."""
    inner = env.unwrapped
    for sub_env in inner.envs if isinstance(inner, SyncVectorEnv) else ():
        _record_raw_returns(sub_env)
    if isinstance(inner, AsyncVectorEnv) and any(inner.call("has_wrapper_attr", "return_rms")):
        raise SettingsError(
            "The envs inside this AsyncVectorEnv normalise their rewards, so their real scores cannot be read. "
            "Remove NormalizeReward, since asyncrl fits the rewards' scale itself, or wrap the whole vector env in it."
        )
    if normalizers := [layer for layer in list(layers(env))[:-1] if _is_reward_normalizer(layer)]:
        recorder = _VectorRecordRawReturn if isinstance(env, VectorEnv) else _RecordRawReturn
        normalizers[-1].env = recorder(normalizers[-1].env)


def _is_reward_normalizer(wrapper: Any) -> bool:
    name = type(wrapper).__name__
    return "return_rms" in vars(wrapper) or bool(re.search("Norm.*Reward|Reward.*Norm", name))


def _call_if_method(masks: Any) -> Any:
    return masks() if callable(masks) else masks


class MaskInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        return obs, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, MASK: _call_if_method(self.env.get_wrapper_attr(_MASK_METHOD))}


class MaskCopiedToInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Copies the mask from a Dict observation, so that it outlasts wrappers that change the observation."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        return obs, {**info, MASK: obs[MASK]}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info if terminated else {**info, MASK: obs[MASK]}


class _VectorMaskInInfo(VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], masks: Any) -> None:
        super().__init__(env)
        self._masks = masks

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        return obs, self._with_masks(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        return obs, rewards, terminated, truncated, self._with_masks(info)

    def _with_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, MASK: list(_call_if_method(self._masks)), f"_{MASK}": np.ones(self.num_envs, bool)}


class _CopiedFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gymnasium keeps `final_obs` without a copy, and the reset of an env that reuses its array overwrites it."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return copy.deepcopy(obs) if truncated else obs, reward, terminated, truncated, info


class _RecordRawReturn(gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._total = 0.0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._total += read_reward(reward)
        return obs, reward, terminated, truncated, {**info, RAW_RETURN: self._total}


class _VectorRecordRawReturn(VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self._totals = np.zeros(self.num_envs)
        self._resetting = np.zeros(self.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        reset_mask = (options or {}).get("reset_mask", slice(None))
        self._totals[reset_mask], self._resetting[reset_mask] = 0, False
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        totals, ended = self._totals + np.where(self._resetting, 0, rewards), np.logical_or(terminated, truncated)
        self._totals, self._resetting = totals * ~ended, ended & (autoreset_mode(self.env) == AutoresetMode.NEXT_STEP)
        return obs, rewards, terminated, truncated, {**info, RAW_RETURN: totals}
