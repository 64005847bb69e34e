"""A vector env seen as one env, for playing whole episodes."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from asyncrl.core.spaces import Spaces
from asyncrl.envs.outputs import autoreset_mode, final_info, unbatch


class SingleEnvView(gymnasium.Env[Any, Any]):
    """Follows one env of the vector. The others must step too, and take random legal actions."""

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        self.envs, self.followed = envs, 0
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self.metadata, self.render_mode = dict(envs.metadata), envs.render_mode
        self._mode = autoreset_mode(envs)
        self._actions = Spaces(Discrete(1), self.action_space)
        self._masks = np.ones((envs.num_envs, sum(self._actions.action_choices)), bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        obs, info = self.envs.reset(seed=seed, options=options)
        self._update_masks(obs, info)
        return unbatch(obs, self.followed), unbatch(info, self.followed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        count, i = self.envs.num_envs, self.followed
        actions = [action]
        if count > 1:
            actions = self._actions.decode_actions(self._actions.random_actions(self.np_random, count, self._masks))
            actions[i] = action
        empty: Any = create_empty_array(self.action_space, count)
        obs, rewards, terminated, truncated, info = self.envs.step(concatenate(self.action_space, actions, empty))
        env_obs, env_info = unbatch(obs, i), unbatch(info, i)
        self._update_masks(obs, info)
        ended = np.logical_or(terminated, truncated)
        if self._mode == AutoresetMode.DISABLED and ended.any() and not ended[i]:
            self._update_masks(*self.envs.reset(options={"reset_mask": ended}))
        if self._mode == AutoresetMode.SAME_STEP and ended[i]:
            env_obs, env_info = env_info.get("final_obs", env_obs), final_info(info, i)
        return env_obs, float(rewards[i]), bool(terminated[i]), bool(truncated[i]), env_info

    def render(self) -> Any:
        frames = self.envs.render()
        return None if frames is None else frames[self.followed]

    def close(self) -> None:
        self.envs.close()

    def _update_masks(self, obs: Any, info: dict[str, Any]) -> None:
        if self.envs.num_envs > 1 and self._actions.find_mask(obs, info) is not None:
            for env in range(self.envs.num_envs):
                if (mask := self._actions.find_mask(unbatch(obs, env), unbatch(info, env))) is not None:
                    self._masks[env] = self._actions.read_mask(mask)
