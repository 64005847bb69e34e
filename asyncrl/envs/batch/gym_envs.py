"""A batch of ordinary Gymnasium envs."""

import traceback
from typing import Any

import numpy as np

from asyncrl.core.spaces import MASK
from asyncrl.envs.batch.single_agent import SingleAgentBatch
from asyncrl.envs.batch.step_writer import Timestep
from asyncrl.envs.outputs import MAX_REWARD, read_reward, read_score, seed_spaces
from asyncrl.system.heartbeat import beat


class GymEnvBatch(SingleAgentBatch):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._returns = [0.0] * len(self._indices)
        self._lengths = [0] * len(self._indices)
        self._at_final_obs = [False] * len(self._indices)

    def _decode(self, actions: np.ndarray) -> list[Any]:
        return self._spaces.decode_actions(actions)

    def _step_instances(self, actions: list[Any], timestep: Timestep, next_timestep: Timestep) -> dict[int, str]:
        """A cheap env's step takes a few microseconds, so the common case is inlined to avoid function calls."""
        faults, rewards = {}, [0.0] * len(actions)
        returns, lengths, at_final_obs = self._returns, self._lengths, self._at_final_obs
        info_keys = self._env_spec.info_keys
        leaf, ndarray = self._spaces.obs_leaves[0], np.ndarray
        one_array, shape, dtype = (
            not (leaf.path or self._spaces.masked or self._spaces.info_shapes),
            leaf.shape,
            leaf.space.dtype,
        )
        observations = next_timestep[leaf.name]
        for i, (env, action) in enumerate(zip(self._instances, actions, strict=True)):
            beat()
            try:
                if at_final_obs[i]:
                    timestep["valid"][i] = False
                    self._start(i, next_timestep)
                    continue
                obs, reward, terminated, truncated, info = env.step(action)
                if type(reward) is not float or not -MAX_REWARD < reward < MAX_REWARD:
                    reward = read_reward(reward)
                rewards[i] = reward
                returns[i] += reward
                lengths[i] += 1
                if info_keys:
                    self._writer.record_info(i, info)
                if terminated or truncated:
                    self._end_episode(i, obs, terminated, info, timestep, next_timestep)
                elif one_array and type(obs) is ndarray and obs.shape == shape and obs.dtype is dtype:
                    observations[i] = obs
                else:
                    self._observe(i, obs, info, next_timestep)
            except Exception:
                faults[i] = traceback.format_exc()
        timestep["reward"][:] = rewards
        return faults

    def _end_episode(
        self, i: int, obs: Any, terminated: bool, info: dict[str, Any], timestep: Timestep, next_timestep: Timestep
    ) -> None:
        timestep["episode_length"][i] = self._lengths[i]
        timestep["episode_return"][i] = self._returns[i] * self._reward_scale
        timestep["episode_score"][i] = read_score(info, self._env_spec.score_key, self._returns[i])
        if terminated:
            timestep["terminated"][i] = True
            self._start(i, next_timestep)
        else:
            self._at_final_obs[i] = True
            self._observe(i, obs, info, next_timestep)

    def _start(self, i: int, timestep: Timestep, seed: int | None = None) -> None:
        if seed is not None:
            seed_spaces(self._instances[i], seed)
        obs, info = self._instances[i].reset(seed=seed)
        self._returns[i], self._lengths[i], self._at_final_obs[i] = 0.0, 0, False
        timestep["first"][i] = True
        self._observe(i, obs, info, timestep)

    def _observe(self, i: int, obs: Any, info: dict[str, Any], timestep: Timestep) -> None:
        self._spaces.write_obs(obs, timestep, i)
        self._spaces.write_info(info, timestep, i)
        if self._spaces.masked:
            read = self._spaces.read_final_mask if self._at_final_obs[i] else self._spaces.read_mask
            timestep[MASK][i] = read(self._spaces.find_mask(obs, info))
