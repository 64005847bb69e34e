"""The one interface behind which all tensor envs are used."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from asyncrl.core.spaces import BadValue


class Step(NamedTuple):
    """Its tensors are the env's, which may overwrite them in its next step."""

    obs: Any
    """After the reset of any env that has ended."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    """Never true where `terminated` is."""
    final_obs: Any
    """From before those resets, or None if the env does not tell."""
    info: Mapping[str, Any]


class TensorEnv(ABC):
    """`num_envs` envs of `agents` agents each. The first axis of every tensor is over all the agents."""

    agents = 1
    observation_space: Space[Any]
    action_space: Space[Any]

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, int(attribute(env, "num_envs"))
        self.device = torch.empty(0, device=attribute(env, "device")).device  # with its index filled in
        self.resets = 0
        """Training and evaluation share the env. This tells each when the other has reset it."""
        self._closed = False

    @property
    def width(self) -> int:
        return self.num_envs * self.agents

    def reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        self.resets += 1
        if seed is not None and self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        return self._reset(seed)

    def step(self, actions: Any) -> Step:
        obs, reward, terminated, truncated, final_obs, info = self._step(actions)
        reward = self.per_agent(reward, "the reward")
        terminated = self.per_agent(terminated, "terminated").bool()
        return Step(
            obs, reward, terminated, self.per_agent(truncated, "truncated").bool() & ~terminated, final_obs, info
        )

    def per_agent(self, x: Any, name: str) -> Tensor:
        if (x := self.tensor(x)).numel() != self.width:
            raise BadValue(f"{name} has shape {tuple(x.shape)}, and must have shape {(self.width,)}")
        return x.reshape(-1)

    def tensor(self, x: Any) -> Tensor:
        """Another framework's array, such as JAX's, is shared through DLPack."""
        shareable = hasattr(x, "__dlpack__") and not isinstance(x, Tensor)
        return torch.as_tensor(torch.from_dlpack(x) if shareable else x, device=self.device).detach()

    def render(self) -> Any:
        return self.env.render() if hasattr(self.env, "render") else None

    def close(self) -> None:
        if not self._closed and hasattr(self.env, "close"):
            self._closed = True
            self.env.close()

    @abstractmethod
    def _reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]: ...

    @abstractmethod
    def _step(self, actions: Any) -> Step: ...


class GymnasiumTensorEnv(TensorEnv):
    """Gymnasium's five results, as Isaac Lab and ManiSkill return them."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = attribute(env, "single_observation_space")
        self.action_space = attribute(env, "single_action_space")

    def _reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        return self.env.reset(seed=seed)

    def _step(self, actions: Any) -> Step:
        result = self.env.step(actions)
        if len(result) != 5:
            raise BadValue(f"step returned {len(result)} values, not (obs, reward, terminated, truncated, info)")
        obs, reward, terminated, truncated, info = result
        return Step(obs, reward, terminated, truncated, info.get("final_obs", info.get("final_observation")), info)


def attribute(env: Any, name: str) -> Any:
    return getattr(env if hasattr(env, name) else env.unwrapped, name)


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the leaves of dicts, TensorDicts and tuples that are nested alike."""
    if hasattr(trees[0], "keys"):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in trees[0].keys()}  # noqa: SIM118
    if isinstance(trees[0], tuple):
        return tuple(map_leaves(function, *children) for children in zip(*trees, strict=True))
    return function(*trees)


def holds_tensors(obs: Any) -> bool:
    found: list[bool] = []
    map_leaves(lambda x: found.append(isinstance(x, Tensor)), obs)
    return any(found)
