"""A tensor env seen as a Gymnasium vector env, for evaluating and watching."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from asyncrl.core.spaces import MASK
from asyncrl.envs.tensor.env import TensorEnv, map_leaves


class VectorView(VectorEnv[Any, Any, Any]):
    """Closing it closes the tensor env only if it `owns` that."""

    def __init__(self, tensor_env: TensorEnv, owns: bool) -> None:
        self.tensor_env, self._owns, self.num_envs = tensor_env, owns, tensor_env.width
        self.single_observation_space, self.single_action_space = tensor_env.observation_space, tensor_env.action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = {**getattr(tensor_env.env, "metadata", {}), "autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        with torch.no_grad():
            obs, info = self.tensor_env.reset(seed)
        return self._arrays(obs), self._masks(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        with torch.no_grad():
            step = self.tensor_env.step(map_leaves(lambda x: torch.tensor(x, device=self.tensor_env.device), actions))
        obs, reward, terminated, truncated = map(self._arrays, step[:4])
        return obs, reward, terminated, truncated, self._masks(step.info)

    def render(self) -> Any:
        """If the env draws one picture, that is every env's."""
        if (frames := self.tensor_env.render()) is None:
            return None
        frames = frames.cpu().numpy() if isinstance(frames, torch.Tensor) else np.asarray(frames)
        return frames if frames.ndim == 4 else [frames] * self.num_envs

    def close_extras(self, **_: Any) -> None:
        if self._owns:
            self.tensor_env.close()

    def _arrays(self, tree: Any) -> Any:
        return map_leaves(lambda x: self.tensor_env.tensor(x).to("cpu", copy=True).numpy(), tree)

    def _masks(self, info: Any) -> dict[str, Any]:
        return {MASK: self._arrays(info[MASK])} if MASK in info else {}
