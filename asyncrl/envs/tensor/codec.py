"""Between a tensor env's observations and actions and a trajectory's fields, without leaving the device."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, Space
from torch import Tensor

from asyncrl.core.spaces import MASK, BadValue, Leaf, Spaces
from asyncrl.envs.outputs import MAX_REWARD
from asyncrl.envs.tensor.env import TensorEnv

_ACTOR_GROUPS = {"policy": None, "actor": None, "state": "privileged_state"}
"""The conventional names of the policy's observation group, each with the name that must be there beside it."""


def actor_keys(space: Space[Any]) -> tuple[str, ...]:
    """The entries that the policy sees, if the env also gives privileged ones that a real robot would lack."""
    names = space.spaces if isinstance(space, Dict) else {}
    groups = [name for name, beside in _ACTOR_GROUPS.items() if name in names and (not beside or beside in names)]
    return (groups[0], *([MASK] if MASK in names else [])) if groups else ()


def find_mask(spaces: Spaces, obs: Any, info: Mapping[str, Any]) -> Any:
    return spaces.find_mask({MASK: obs[MASK]} if hasattr(obs, "keys") and MASK in obs.keys() else None, info)  # noqa: SIM118


class Codec:
    def __init__(self, env: TensorEnv, spaces: Spaces) -> None:
        self._env, self._spaces = env, spaces
        self._decoders = [self._decoder(leaf) for leaf in spaces.action_leaves]
        self._ranges = {
            leaf.name: (self._constant(leaf.start), self._constant(leaf.start + np.reshape(leaf.choices, leaf.shape)))
            for leaf in spaces.obs_leaves
            if leaf.choices
        }

    def observations(self, obs: Any) -> dict[str, Tensor]:
        """A copy of each leaf."""
        return {leaf.name: self._leaf(leaf, obs) for leaf in self._spaces.obs_leaves}

    def inputs(self, obs: Any, info: Mapping[str, Any]) -> dict[str, Tensor]:
        """The leaves, any mask, and the entries of `info` that extensions read."""
        fields = self.observations(obs)
        for key, shape in self._spaces.info_shapes.items():
            if key not in info or (x := self._env.tensor(info[key])).shape != (self._env.width, *shape):
                raise BadValue(f"info[{key!r}] must have the shape that it had after the first reset")
            fields[f"info/{key}"] = x.to(torch.float32, copy=True)
        if self._spaces.masked:
            fields[MASK] = self._mask(find_mask(self._spaces, obs, info))
        return fields

    def actions(self, actions: Tensor) -> Any:
        """[N, action_size] in the env's action space."""
        parts = actions.split([leaf.size for leaf in self._spaces.action_leaves], 1)
        return self._spaces.nest_actions([decode(x) for decode, x in zip(self._decoders, parts, strict=True)])

    def problems(self, fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each thing that can be wrong with these fields, whether it is."""
        found = {}
        for name, x in fields.items():
            if name == MASK:
                found[f"{MASK} allows no action"] = ~x.any(-1).all()
            elif name in self._ranges:
                low, high = self._ranges[name]
                found[f"{name} is outside its space"] = ((x < low) | (x >= high)).any()
            elif x.is_floating_point():
                found[f"{name} holds NaN or infinity"] = ~(x.abs().amax() < MAX_REWARD)
        return found

    def _leaf(self, leaf: Leaf, obs: Any) -> Tensor:
        try:
            for key in leaf.path:
                obs = obs[key]
        except (KeyError, IndexError, TypeError):
            raise BadValue(f"{leaf.name} is missing from the observation") from None
        x, shape = self._env.tensor(obs), (self._env.width, *leaf.shape)
        if x.shape != shape:
            raise BadValue(f"{leaf.name} has shape {tuple(x.shape)}, but a batch of its space has shape {shape}")
        if x.is_floating_point() and leaf.dtype == "uint8":
            raise BadValue(f"{leaf.name} has dtype {x.dtype}, but its space has dtype {leaf.space.dtype}")
        return x.to(getattr(torch, leaf.dtype), copy=True, memory_format=torch.contiguous_format)

    def _mask(self, mask: Any) -> Tensor:
        if mask is None:
            raise BadValue(f"{MASK} is missing, though the first observation had one")
        spaces, heads = self._spaces, mask if isinstance(mask, tuple | list) else [mask]
        flat = torch.cat([self._env.tensor(head).reshape(self._env.width, -1) for head in heads], 1).bool()
        if flat.shape[1] != sum(spaces.action_choices):
            raise BadValue(f"{MASK} has {flat.shape[1]} entries, but there are {sum(spaces.action_choices)} choices")
        if spaces.action_size > 1:  # as in `Spaces.read_mask`
            can_act = flat.any(1) | bool(spaces.continuous_size)
            for start, stop in itertools.pairwise(itertools.accumulate(spaces.action_choices, initial=0)):
                flat[:, start] |= can_act & ~flat[:, start:stop].any(1)
        return flat

    def _decoder(self, leaf: Leaf) -> Callable[[Tensor], Tensor]:
        dtype = getattr(torch, str(leaf.space.dtype))
        if leaf.choices:
            start = self._constant(leaf.start)
            return lambda x: (x.reshape(-1, *leaf.shape).long() + start).to(dtype)
        bounds = self._spaces.bounds[leaf.path]
        exact = np.float64 if dtype == torch.float64 else np.float32
        constants = bounds.middle, bounds.radius, bounds.low, bounds.high
        middle, radius, low, high = (self._constant(np.asarray(x, exact)) for x in constants)

        def decode(x: Tensor) -> Tensor:
            fitted = torch.addcmul(middle, radius, x.reshape(-1, *leaf.shape)).clamp(low, high)
            return (fitted.round() if bounds.is_integer else fitted).to(dtype)

        return decode

    def _constant(self, x: np.ndarray) -> Tensor:
        return torch.tensor(x, device=self._env.device)


def raise_if_any(problems: Mapping[str, Tensor]) -> None:
    """This waits for the device."""
    for text, found in zip(problems, torch.stack(list(problems.values())).tolist() if problems else (), strict=True):
        if found:
            raise BadValue(text)
