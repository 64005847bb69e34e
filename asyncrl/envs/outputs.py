"""Reading and validating env outputs, and accessing env attributes and spaces through wrappers."""

import copy
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.spaces import Dict, Space
from gymnasium.vector import AutoresetMode, VectorEnv

from asyncrl.core.errors import RunError, SettingsError, nearest
from asyncrl.core.seeds import derive_seed
from asyncrl.core.spaces import BadValue

MAX_REWARD = 3e38
SHAPING = "reward_shaping"
"""The env attribute that holds its reward coefficients by name. A multi-agent env holds one such dict per agent."""
RAW_RETURN = "unnormalized_return"
"""The entry of `info` with the episode's return so far, from below a wrapper that normalises rewards."""


def read_score(info: Mapping[str, Any], key: str | None, reward_sum: float) -> float:
    """An episode's score, from its last step's `info` and the sum of its rewards."""
    return float(info[key] if key else info.get(RAW_RETURN, reward_sum))


def read_reward(reward: Any) -> float:
    """A reward as a float that stays finite in float32."""
    try:
        value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise BadValue(f"the reward is {reward!r}, and must be one number") from None
    if not math.fabs(value) < MAX_REWARD:
        raise BadValue(f"the reward is {value}")
    return value


def read_info(info: Any, key: str) -> float | None:
    """The number at `key`, which is a.b for a nested entry. None if missing."""
    value = info.get(key) if isinstance(info, Mapping) else None
    if value is None:
        outer, _, inner = key.partition(".")
        return read_info(info.get(outer), inner) if inner and isinstance(info, Mapping) else None
    try:
        return float(value.item() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError):
        raise BadValue(f"info[{key!r}] is not one number. Take it out of --info_keys") from None


def unbatch(batch: Any, i: int) -> Any:
    """Env i's entry in a vector env's observations or info. An entry `_name` says which envs have a `name`."""
    if isinstance(batch, Mapping):
        return {
            key: unbatch(value, i)
            for key, value in batch.items()
            if not (str(key).startswith("_") and key[1:] in batch) and (f"_{key}" not in batch or batch[f"_{key}"][i])
        }
    if isinstance(batch, tuple):
        return tuple(unbatch(item, i) for item in batch)
    per_env = (isinstance(batch, list) or np.ndim(batch) > 0) and i < len(batch)
    return batch[i] if per_env else batch


def final_info(info: Any, i: int) -> dict[str, Any]:
    """Env i's entry in a vector env's info, as it was before any reset in that step."""
    env_info = unbatch(info, i)
    return env_info | (env_info.get("final_info") or {})


def seed_spaces(env: Any, seed: int) -> None:
    """Seed an env's spaces, which `reset` does not. An env may sample its states or an opponent's moves from them.

    A space that is a class attribute is copied first, since every env of that class would draw from it.
    """
    inner = env.unwrapped
    for name in ("observation_space", "action_space"):
        if name not in vars(inner) and isinstance(shared := getattr(type(inner), name, None), Space):
            setattr(inner, name, copy.deepcopy(shared))
        if isinstance(space := getattr(inner, name, None), Space):
            space.seed(derive_seed(seed, name))


def autoreset_mode(envs: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # The attribute comes first, because vector envs of one env class can share one metadata dict.
    declared = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


def unwrapped(env: Any) -> Any:
    """The innermost env. A parallel env need not subclass PettingZoo's, so it may have no `unwrapped`."""
    return getattr(env, "unwrapped", env)


def set_attributes(env: Any, attributes: Mapping[str, Any]) -> None:
    """Set each attribute on the env or wrapper that has it. A vector env forwards it to its sub-envs."""
    vector, plain, inner = isinstance(env, VectorEnv), isinstance(env, Env), unwrapped(env)
    for name, value in attributes.items():
        if not plain and hasattr(inner, name):
            setattr(inner, name, value)
        elif vector and hasattr(inner, "set_attr") and all(inner.call("has_wrapper_attr", name)):
            inner.set_attr(name, [value] * env.num_envs)
        elif plain and env.has_wrapper_attr(name):
            env.set_wrapper_attr(name, value)
        else:
            raise RunError(f"set_envs: {type(inner).__name__} has no attribute {name!r}.{nearest(name, vars(inner))}")


def read_shaping(env: Any, agent: Any = None) -> dict[str, float]:
    """The numbers in an env's `reward_shaping`, if it has one."""
    inner = unwrapped(env)
    if isinstance(env, Env) and env.has_wrapper_attr(SHAPING):
        found = env.get_wrapper_attr(SHAPING)
    elif isinstance(env, VectorEnv) and hasattr(inner, "set_attr") and all(inner.call("has_wrapper_attr", SHAPING)):
        found = inner.get_attr(SHAPING)[0]
    else:
        found = getattr(inner, SHAPING, None)
    found = found.get(agent) if agent is not None and isinstance(found, Mapping) else found
    if isinstance(found, Mapping) and all(isinstance(k, str) and isinstance(x, Real) for k, x in found.items()):
        return {name: float(x) for name, x in found.items()}
    return {}


def text_entries(space: Space[Any], name: str = "obs") -> list[str]:
    """The entries of a Dict space, at any depth, that `without_text` leaves out."""
    if not isinstance(space, Dict) or _is_text(space):
        return []
    return [
        entry
        for key, child in space.items()
        for entry in ([f"{name}[{key!r}]"] if _is_text(child) else text_entries(child, f"{name}[{key!r}]"))
    ]


def without_text(space: Space[Any]) -> Space[Any]:
    """A Dict space without its text entries, provided that it has others."""
    if not (isinstance(space, Dict) and text_entries(space)):
        return space
    return Dict([(key, without_text(child)) for key, child in space.items() if not _is_text(child)])


def _is_text(space: Space[Any]) -> bool:
    if isinstance(space, Dict):
        return len(space) > 0 and all(map(_is_text, space.values()))
    return space.dtype is not None and space.dtype.kind == "U"  # Text, and MiniGrid's MissionSpace


def select_keys(space: Space[Any], keys: tuple[str, ...], name: str = "obs") -> Space[Any]:
    """The part of a Dict space that `--obs_keys` names. With no keys, all of it."""
    if not keys:
        return space
    if not isinstance(space, Dict):
        raise SettingsError(f"--obs_keys picks entries of a Dict, and {name} is {space}. Leave {keys[0]!r} out.")
    nested_keys: dict[str, list[str]] = {}
    for key in keys:
        outer, _, inner = (key, "", "") if key in space.spaces else key.partition(".")
        if outer not in space.spaces:
            known = [str(entry) for entry in space.spaces]
            raise SettingsError(f"--obs_keys: {name} has no {outer!r}.{nearest(outer, known)} It has {known}.")
        nested_keys.setdefault(outer, []).append(inner)
    return Dict(
        [
            (key, select_keys(child, () if "" in nested_keys[key] else tuple(nested_keys[key]), f"{name}[{key!r}]"))
            for key, child in space.items()
            if key in nested_keys
        ]
    )
